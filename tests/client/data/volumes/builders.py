"""Small test volumes, written by SimpleITK to keep reader tests independent of fedrt's writer."""

import numpy as np
import SimpleITK as sitk

from fedrt.client.data.volumes.header import get_volume_suffix

SHAPE = (6, 10, 12)


def make_ct_array():
    hu = np.full(SHAPE, -1000, np.int16)
    hu[:, 1:9, 1:11] = np.random.default_rng(0).integers(-120, 120, (6, 8, 10))
    return hu


def make_organ_mask(dtype=np.uint8, value=1):
    mask = np.zeros(SHAPE, dtype)
    mask[1:3, 2:5, 3:8] = mask[3, 2, 3] = value
    return mask


def make_itk_image(array):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing((0.9, 1.1, 2.5))
    image.SetOrigin((-210.3, 33.7, -1402.5))
    return image


def write_test_volume(volume, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name("temporary" + get_volume_suffix(path))
    image = volume if isinstance(volume, sitk.Image) else make_itk_image(volume)
    sitk.WriteImage(image, temporary_path, useCompression=True)
    return temporary_path.rename(path)


def write_volume_layout(data_directory, images="", masks=""):
    for name in images.split():
        write_test_volume(make_ct_array(), data_directory / name)
    for name in masks.split():
        write_test_volume(make_organ_mask(), data_directory / name)
