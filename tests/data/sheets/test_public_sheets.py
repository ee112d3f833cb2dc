"""Stand-ins for eight public label sheets, loaded by the commands that the manual shows."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from dataset_files import create_empty_files
from scan_files import write_dicom

import covidjax
from covidjax.cli import commands, runner
from covidjax.data.loading import load_dataset_with_options

MANUAL = (Path(__file__).parents[3] / "docs/label-sheets.md").read_text("utf-8")
COMMANDS = {
    shlex.split(line)[2]: shlex.split(line)[1:] for line in re.findall("(?m)^covidjax .*", MANUAL)
}
COVIDX = """\
3 SARS-10.1148rg.2420-day0.jpeg pneumonia cohen
COVID 1 COVID(1).png COVID-19 sirm
003d8fa0-6bf1 003d8fa0-6bf1.png normal rsna
"""
COHEN = """\
patientid,offset,sex,age,finding,RT_PCR_positive,survival,intubated,intubation_present,went_icu,\
in_icu,needed_supplemental_O2,extubated,temperature,pO2_saturation,leukocyte_count,\
neutrophil_count,lymphocyte_count,view,modality,date,location,folder,filename,doi,url,license,\
clinical_notes,other_notes,
2,0,M,65,Pneumonia/Viral/COVID-19,Y,Y,N,N,N,N,Y,,,,,,,PA,X-ray,2020,"A, B",images,a.jpeg,,,,"x
y",,
2,0,M,65,Pneumonia/Viral/COVID-19,Y,Y,N,N,N,N,Y,,,,,,,L,X-ray,2020,,images,b.jpeg,,,,,,
3,4,M,74,Pneumonia/Viral/SARS,,N,,,,,,,,,,,,AP Supine,X-ray,2004,,images,c.jpg,,,,,,
4,,,,todo,,,,,,,,,,,,,,PA,X-ray,,,images,d.jpg,,,,,,
5,,,,Pneumonia/Viral/COVID-19,,,,,,,,,,,,,,Axial,CT,,,volumes,e.nii.gz,,,,,,
"""
FIGURE1 = """\
patientid,offset,sex,age,finding,survival,temperature,pO2 saturation,view,modality,\
artifacts/distortion,notes
COVID-00001,13,M,33,COVID-19,,,58,AP erect,X-ray,,38°
COVID-00002,,M,50+,,,,,AP erect,X-ray,,
COVID-00015a,,,67+,COVID-19,,39.1,,,X-ray,,
COVID-00015b,,,67+,COVID-19,,,,,X-ray,,
COVID-00023,,,,No finding,,,,,X-ray,,
"""
NIH = """\
Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,\
OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],
00000001_000.png,Edema|Pneumonia,0,1,58,M,PA,2682,2749,0.143,0.143
00000001_001.png,Cardiomegaly,1,1,58,M,PA,2894,2729,0.143,0.143
00000002_000.png,No Finding,0,2,81,M,AP,2500,2048,0.171,0.171
"""
CHEXPERT = """\
Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Enlarged Cardiomediastinum,Cardiomegaly,\
Lung Opacity,Lung Lesion,Edema,Consolidation,Pneumonia,Atelectasis,Pneumothorax,Pleural Effusion,\
Pleural Other,Fracture,Support Devices
{0}1/study1/view1_frontal.jpg,Female,68,Frontal,AP,1.0,,,,,,,,,0.0,,,,1.0
{0}2/study1/view1_frontal.jpg,Female,87,Frontal,AP,,,-1.0,1.0,,,,1.0,,,,,,
{0}2/study1/view2_lateral.jpg,Female,87,Lateral,,,,-1.0,1.0,,,,1.0,,,,,,
{0}3/study1/view1_frontal.jpg,Male,41,Frontal,PA,,,,1.0,,,,-1.0,,,,,,
""".format("CheXpert-v1.0-small/train/patient0000")
RSNA = """\
patientId,x,y,width,height,Target
0004cfab-14fd,,,,,0
00436515-870c,264.0,152.0,213.0,379.0,1
00436515-870c,562.0,152.0,256.0,453.0,1
"""
SIIM = """\
id,Negative for Pneumonia,Typical Appearance,Indeterminate Appearance,Atypical Appearance
00086460a852_study,0,1,0,0
000c9c05fd14_study,0,0,0,1
00292f8c37bd_study,1,0,0,0
"""
VINBIGDATA = """\
image_id,class_name,class_id,rad_id,x_min,y_min,x_max,y_max
50a418190bc3,No finding,14,R11,,,,
9a5094b2563a,No finding,14,R8,,,,
9a5094b2563a,Cardiomegaly,3,R10,691.0,1375.0,1653.0,1831.0
50a418190bc3,No finding,14,R7,,,,
9a5094b2563a,Aortic enlargement,0,R9,1264.0,743.0,1611.0,1019.0
"""
CHEXPERT_FILE = "CheXpert-v1.0-small/train/patient0000{}/study1/view1_frontal.jpg"
# DATA in the command -> the sheet, the expected label and patient by file, and any other files
STAND_INS = {
    "train_COVIDx9A.txt": (
        COVIDX,
        {
            "train/SARS-10.1148rg.2420-day0.jpeg": ("pneumonia", "3"),
            "train/COVID(1).png": ("COVID-19", "COVID 1"),
            "train/003d8fa0-6bf1.png": ("normal", "003d8fa0-6bf1"),
        },
        ["test/COVID(1).png"],
    ),
    "covid-chestxray-dataset": (
        COHEN,
        {
            "covid-chestxray-dataset/images/a.jpeg": ("COVID", "2"),
            "covid-chestxray-dataset/images/c.jpg": ("other", "3"),
        },
        ["covid-chestxray-dataset/requirements.txt", "covid-chestxray-dataset/docs/a.jpeg"],
    ),
    "Figure1-COVID-chestxray-dataset": (
        FIGURE1,
        {
            "Figure1-COVID-chestxray-dataset/images/COVID-00001.jpg": ("COVID", "COVID-00001"),
            "Figure1-COVID-chestxray-dataset/images/COVID-00015a.png": ("COVID", "COVID-00015"),
            "Figure1-COVID-chestxray-dataset/images/COVID-00015b.png": ("COVID", "COVID-00015"),
            "Figure1-COVID-chestxray-dataset/images/COVID-00023.jpg": ("other", "COVID-00023"),
        },
        ["Figure1-COVID-chestxray-dataset/images/COVID-00002.jpg"],
    ),
    "Data_Entry_2017.csv": (
        NIH,
        {
            "images_001/images/00000001_000.png": ("pneumonia", "1"),
            "images_002/images/00000002_000.png": ("normal", "2"),
        },
        ["images_001/images/00000001_001.png"],
    ),
    "CheXpert-v1.0-small/train.csv": (
        CHEXPERT,
        {
            CHEXPERT_FILE.format(1): ("normal", "patient00001"),
            CHEXPERT_FILE.format(2): ("pneumonia", "patient00002"),
        },
        [CHEXPERT_FILE.format(3)],
    ),
    "stage_2_train_labels.csv": (
        RSNA,
        {
            "stage_2_train_images/0004cfab-14fd.dcm": ("other", "0004cfab-14fd"),
            "stage_2_train_images/00436515-870c.dcm": ("pneumonia", "00436515-870c"),
        },
        [],
    ),
    "train_study_level.csv": (
        SIIM,
        {
            "train/00086460a852/9e8302230c91/65761e66de9f.dcm": ("COVID", None),
            "train/00292f8c37bd/73120b4a13cb/f6293b1c49e2.dcm": ("negative", None),
        },
        ["train/000c9c05fd14/e555410bd2cd/51759b5579bc.dcm"],
    ),
    "train.csv": (
        VINBIGDATA,
        {
            "train/50a418190bc3.dicom": ("normal", None),
            "train/9a5094b2563a.dicom": ("abnormal", None),
        },
        [],
    ),
}


class DatasetLoadedError(Exception):
    """Ends a command after it has loaded its data."""


def raise_with_dataset(source, *_, read_options, **__):
    raise DatasetLoadedError(load_dataset_with_options(source, read_options))


@pytest.mark.parametrize("source", STAND_INS)
def test_manual_command_loads_stand_in(tmp_path, monkeypatch, source):
    text, expected, other_files = STAND_INS[source]
    create_empty_files(tmp_path, *expected, *other_files)
    for name in expected:
        if name.endswith((".dcm", ".dicom")):
            write_dicom(tmp_path / name, np.eye(8, dtype="u2"))
    sheet_path = tmp_path / source
    (sheet_path / "metadata.csv" if sheet_path.is_dir() else sheet_path).write_text(text, "cp1252")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "configure_compilation_cache", lambda: None)
    monkeypatch.setitem(vars(covidjax), "evaluate", raise_with_dataset)

    with pytest.raises(DatasetLoadedError) as caught:
        commands.app(COMMANDS[source], standalone_mode=False)
    data = caught.value.args[0]
    labels, patients = zip(*expected.values(), strict=True)
    assert data.files == [tmp_path / name for name in expected]
    assert tuple(data.rows["label"]) == labels
    if all(patients):
        assert tuple(data.rows["patient"]) == patients
