"""Read DICOM exports, and write predictions as DICOM."""
