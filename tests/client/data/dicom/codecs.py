"""Transcode DICOM files with GDCM."""

import pydicom
import pytest
from pydicom import uid

CODECS = {
    uid.JPEGLosslessSV1: "JPEGLosslessProcess14_1",
    uid.JPEGLSLossless: "JPEGLSLossless",
    uid.JPEG2000Lossless: "JPEG2000Lossless",
    uid.RLELossless: "RLELossless",
    uid.ExplicitVRBigEndian: "ExplicitVRBigEndian",
}


def transcode_file(path, syntax):
    gdcm = pytest.importorskip("gdcm")
    reader, transcoder, writer = (
        gdcm.ImageReader(),
        gdcm.ImageChangeTransferSyntax(),
        gdcm.ImageWriter(),
    )
    reader.SetFileName(str(path))
    assert reader.Read()
    transcoder.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, CODECS[syntax])))
    transcoder.SetInput(reader.GetImage())
    assert transcoder.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(transcoder.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID == syntax
