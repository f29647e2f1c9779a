"""Small DICOM exports, written with pydicom so that they are independent of the code under test."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

from fedrt.client.data.dicom.config import DicomConfig
from fedrt.client.data.dicom.discovery import find_dicom_cases

ORIENTATIONS = {
    "HFS": (1, 0, 0, 0, 1, 0),
    "HFP": (-1, 0, 0, 0, -1, 0),
    "FFS": (-1, 0, 0, 0, 1, 0),
    "FFP": (1, 0, 0, 0, -1, 0),
    "HFDL": (0, -1, 0, 1, 0, 0),
    "HFDR": (0, 1, 0, -1, 0, 0),
    "FFDL": (0, 1, 0, 1, 0, 0),
    "FFDR": (0, -1, 0, -1, 0, 0),
}
DEPTHS_MM = (-7.5, -4.5, -1.5, 1.5, 4.5, 7.5)
BOX_MM = (2.1, 10.1, -9.9, -3.9)  # x and y limits of a left anterior box


def make_tilted_orientation(degrees):
    angle = np.radians(degrees)
    return (1, 0, 0, 0, round(np.cos(angle), 8), round(-np.sin(angle), 8))


def make_dataset(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def write_dataset(dataset, path, syntax=uid.ExplicitVRLittleEndian):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)
    return path


def edit_dicom_file(path, **attributes):
    """Set `attributes` in the file at `path`. A value of None removes the attribute."""
    dataset = pydicom.dcmread(path)
    dataset.update(attributes)
    for keyword in [keyword for keyword, value in attributes.items() if value is None]:
        delattr(dataset, keyword)
    dataset.save_as(path)


def make_rectangle_contour(z_mm, box_mm=BOX_MM):
    left, right, front, back = box_mm
    return [(left, front, z_mm), (right, front, z_mm), (right, back, z_mm), (left, back, z_mm)]


def make_box_contours(depths_mm=DEPTHS_MM[3:5], box_mm=BOX_MM):
    return [make_rectangle_contour(z_mm, box_mm) for z_mm in depths_mm]


@dataclass
class CtSeriesFixture:
    """A CT series centered on the z axis, written to `directory` on construction."""

    directory: Path
    patient: str = "P1"
    name: str = "a"  # distinguishes a patient's series
    frame_key: str = "a"
    depths_mm: tuple = DEPTHS_MM
    orientation: tuple = ORIENTATIONS["HFS"]
    pixel_spacing_mm: tuple = (1.0, 1.0)
    shape: tuple = (32, 40)
    stored_values: np.ndarray = None
    syntax: str = uid.ExplicitVRLittleEndian
    attributes: dict = field(default_factory=dict)

    def __post_init__(self):
        if self.stored_values is None:
            rng = np.random.default_rng([*f"{self.patient}{self.name}".encode()])
            self.stored_values = rng.integers(900, 1100, (len(self.depths_mm), *self.shape), "i2")
        self.hu = self.stored_values - 1024
        axis_vectors_mm = (
            np.reshape(self.orientation, (2, 3))[::-1] * np.c_[list(self.pixel_spacing_mm)]
        )
        pixels = np.moveaxis(np.indices(self.shape), 0, -1) - (np.array(self.shape) - 1) / 2
        self.points_mm = np.array([pixels @ axis_vectors_mm + (0, 0, z) for z in self.depths_mm])
        self.series_uid, self.frame_uid = (
            self.make_uid(self.name),
            self.make_uid("frame", self.frame_key),
        )
        self.instance_uids = [self.make_uid(self.name, z) for z in range(len(self.depths_mm))]
        self.paths = [self._write_slice(z) for z in range(len(self.depths_mm))]

    def make_uid(self, *parts):
        return uid.generate_uid(entropy_srcs=[repr((self.patient, *parts))])

    def make_instance_dataset(self, sop_class, modality, name, **attributes):
        dataset = make_dataset(
            SOPClassUID=sop_class,
            SOPInstanceUID=self.make_uid(name, "instance"),
            Modality=modality,
            PatientID=self.patient,
            PatientName="Phantom^Test",
            StudyInstanceUID=self.make_uid("study"),
            SeriesInstanceUID=self.make_uid(name),
        )
        dataset.update(attributes)
        return dataset

    def _write_slice(self, z):
        dataset = self.make_instance_dataset(
            uid.CTImageStorage,
            "CT",
            self.name,
            SOPInstanceUID=self.instance_uids[z],
            FrameOfReferenceUID=self.frame_uid,
            InstanceNumber=len(self.depths_mm) - z,
            ImagePositionPatient=self.points_mm[z, 0, 0].round(6).tolist(),
            ImageOrientationPatient=list(self.orientation),
            PixelSpacing=list(self.pixel_spacing_mm),
            SliceThickness=3,
            RescaleSlope=1,
            RescaleIntercept=-1024,
        )
        dataset.set_pixel_data(
            self.stored_values[z], "MONOCHROME2", 16, generate_instance_uid=False
        )
        dataset.update(self.attributes)
        return write_dataset(dataset, self.directory / f"{self.name}{z}.dcm", self.syntax)

    def convert_to_enhanced_ct(self, order=None):
        """Replace the slices with one enhanced CT file that has a different rescale per frame."""
        order = order or range(len(self.paths))
        dataset, groups = pydicom.dcmread(self.paths[0]), []
        for z in order:
            position = make_dataset(
                ImagePositionPatient=pydicom.dcmread(self.paths[z]).ImagePositionPatient
            )
            rescale = make_dataset(RescaleSlope=1, RescaleIntercept=z - 1024, RescaleType="HU")
            groups.append(
                make_dataset(
                    PlanePositionSequence=[position], PixelValueTransformationSequence=[rescale]
                )
            )
        shared = make_dataset(
            PlaneOrientationSequence=[make_dataset(ImageOrientationPatient=list(self.orientation))],
            PixelMeasuresSequence=[
                make_dataset(PixelSpacing=list(self.pixel_spacing_mm), SliceThickness=3)
            ],
        )
        for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
            delattr(dataset, keyword)
        del dataset.RescaleSlope, dataset.RescaleIntercept, dataset.SliceThickness
        dataset.SOPClassUID = uid.EnhancedCTImageStorage
        dataset.SharedFunctionalGroupsSequence = [shared]
        dataset.PerFrameFunctionalGroupsSequence = groups
        frames = np.stack([self.stored_values[z] - z for z in order])
        dataset.set_pixel_data(frames, "MONOCHROME2", 16, generate_instance_uid=False)
        for path in self.paths:
            path.unlink()
        self.instance_uids = self.instance_uids[:1]
        self.paths = [write_dataset(dataset, self.directory / f"{self.name}.dcm", self.syntax)]
        return self.paths[0]

    def make_structure_set(self, structures, name="rs", kind="CLOSED_PLANAR", **attributes):
        """Make an RTSTRUCT from {name: [contour, ...]}, with ROIContourSequence reversed."""
        images = [
            make_dataset(ReferencedSOPInstanceUID=instance_uid)
            for instance_uid in self.instance_uids
        ]
        series = make_dataset(SeriesInstanceUID=self.series_uid, ContourImageSequence=images)
        study = make_dataset(RTReferencedSeriesSequence=[series])
        frame = make_dataset(FrameOfReferenceUID=self.frame_uid, RTReferencedStudySequence=[study])
        rois, roi_contours = [], []
        for roi_number, (roi_name, contours) in enumerate(structures.items(), 3):
            rois.append(
                make_dataset(
                    ROINumber=roi_number,
                    ROIName=roi_name,
                    ReferencedFrameOfReferenceUID=self.frame_uid,
                )
            )
            sequence = [
                make_dataset(
                    ContourGeometricType=kind,
                    NumberOfContourPoints=len(points),
                    ContourData=np.round(points, 6).ravel().tolist(),
                )
                for points in contours
            ]
            roi_contours.insert(
                0, make_dataset(ReferencedROINumber=roi_number, ContourSequence=sequence)
            )
        return self.make_instance_dataset(
            uid.RTStructureSetStorage,
            "RTSTRUCT",
            name,
            **{
                "StructureSetLabel": name,
                "ReferencedFrameOfReferenceSequence": [frame],
                "StructureSetROISequence": rois,
                "ROIContourSequence": roi_contours,
                **attributes,
            },
        )

    def write_structure_set(self, structures, name="rs", **options):
        dataset = self.make_structure_set(structures, name, **options)
        return write_dataset(dataset, self.directory / f"{name}.dcm", self.syntax)


def find_export_cases(directory, cache_directory=None, **dicom_settings):
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return find_dicom_cases(
        files,
        data_directory=directory,
        dicom_config=DicomConfig(**dicom_settings),
        cache_directory=cache_directory,
    )


def find_single_case(directory, **dicom_settings):
    (case,) = find_export_cases(directory, **dicom_settings)
    return case


def format_issues(case):
    return " ".join(str(issue) for issue in case.issues)


def list_issue_codes(case):
    return [issue.code for issue in case.issues]


def read_dense_mask(case, name="Box"):
    return case.scan.read_masks([name])[name].to_dense(case.scan.grid.shape)


def compute_voxel_positions_mm(grid):
    return grid.origin_mm + np.moveaxis(np.indices(grid.shape), 0, -1) @ grid.axis_vectors_mm


def make_expected_box_mask(grid, depths_mm=(0, 6), box_mm=BOX_MM):
    """Return the voxels whose centers are in the box, from patient coordinates only."""
    x, y, z = np.moveaxis(compute_voxel_positions_mm(grid), -1, 0)
    left, right, front, back = box_mm
    return (
        (left < x)
        & (x < right)
        & (front < y)
        & (y < back)
        & (depths_mm[0] < z)
        & (z < depths_mm[1])
    )
