"""A manifest, however it was saved, is read right or refused with the cause."""

import os

import pytest

from monai_triton import ScanError
from monai_triton.finding.found import ManifestCase
from monai_triton.finding.manifest.cases import Manifest
from tests.support import run

CLEAN = 'case,image,site\n007,scans/a.nii,"Zürich, ZH"\nP 2,scans/b.nii,08\n'
SEMICOLONS = "case;image;site\n007;scans/a.nii;Zürich, ZH\nP 2;scans/b.nii;08\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "scans").mkdir()
    for name in "abc":
        (tmp_path / f"scans/{name}.nii").touch()

    def cases(content, channels=("image",)):
        file = tmp_path / "cases.csv"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return Manifest(file).cases(channels)

    return cases


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.strip() + "\x1a",
        CLEAN.replace("case,image", " CASE ,Image\xa0"),
        CLEAN.replace("scans/", ".\\scans\\"),
        CLEAN.replace("007", '="007"'),
        CLEAN.replace(",s", ", s").replace(',"', ', "').replace('H"', 'H" '),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("P 2", "\n,,\n  \n# the second site\ncase,image,site\nP 2"),
        "sep=;\n" + SEMICOLONS,
        'A 5" case study, of one image;;\n"Case";Spleen;\n;;\n' + SEMICOLONS,
        ";;;\n" + "".join(f";{line}\n" for line in SEMICOLONS.splitlines()),
        'site,image,case\n"Zürich, ZH","""scans/a.nii""","007"\n08,scans/b.nii,P 2',
    ],
)
def test_each_way_to_save_it_gives_the_same_cases(read, tmp_path, content):
    found = [(c.case.name, tmp_path / c.images[0], c.case.columns) for c in read(content)]
    assert found == [
        ("007", tmp_path / "scans/a.nii", {"site": "Zürich, ZH"}),
        ("P 2", tmp_path / "scans/b.nii", {"site": "08"}),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("case,image\n", "a header, but no case"),
        (CLEAN.encode("cp1252"), r"not UTF-8 \(line 2\)"),
        (b"PK\x03\x04...", "it is a damaged workbook"),
        (b"\xd0\xcf\x11\xe0...", r"an old \.xls workbook, or has a password"),
        ("scans/a.nii\n", "no row has the columns case and image.*'scans/a.nii'"),
        ("Title\nNr;Ordner\n1;scans/a.nii", "--column case=NAME; the header has 'Nr', 'Ordner'"),
        ("case,where\n1,scans/a.nii", "no column image;.*the header has 'case', 'where'"),
        ("ID,PatientID,Path\n1,2,scans/a.nii", "its case may be in 'ID' or 'PatientID'"),
        ("ID,Folder,File\n1,scans,a.nii", "its image may be in 'Folder' or 'File'"),
        (
            "Patient ID,Age,Visit,Path\n1,50,a,scans/a.nii\n1,51,b,scans/b.nii",
            r"is repeated.*--column 'case=Patient ID\+Visit'",
        ),
        ("case,image,Image\n1,scans/a.nii,scans/b.nii", "'image' and 'Image' mean the same"),
        (CLEAN.replace('"', ""), "line 2 has 4 cells and the header 3"),
        (CLEAN.replace('H"', "H"), 'line 2 has a cell that starts with "'),
        (
            'case,image,site\n1,scans/a.nii,"\n2,scans/b.nii,"\n',
            'line 2 has a cell that starts with "',
        ),
        ('case,site,image\n1,",scans/a.nii\n2,",scans/b.nii\n', "line 2 has a cell that starts"),
        (CLEAN + ",scans/c.nii,1", "line 4 has no case"),
        (CLEAN + "Total,,2", "line 4, case 'Total': it has no image"),
        (CLEAN + "#3,scans/c.nii,1", "line 4 starts with #"),
        (CLEAN + "p 2,scans/c.nii,1", "'P 2' and 'p 2' is repeated, on lines 3, 4"),
        (CLEAN + r"3,C:\scans\c.nii,1", "line 4, case '3': its image has a Windows path"),
        ("case,image,series\n1,scans/a.nii,3", "a series rule is.*rename the column 'series'"),
        ("case,image,reference\n1,scans/a.nii,.", "its reference holds no mask"),
    ],
)
def test_a_refusal_names_the_cause(read, content, cause):
    with pytest.raises(ScanError, match=cause) as refusal:
        read(content)
    assert refusal.value.code == "manifest"


def test_every_repeat_and_every_missing_file_is_named_at_once(read):
    lines = [f"c{n // 2},gone{n}.nii,lost{n}.nii" for n in range(60)]
    with pytest.raises(ScanError, match="has 150 problems") as refusal:
        read("\n".join(["case,image,reference", *lines]))
    for n in range(60):
        assert all(
            t in str(refusal.value) for t in (f"gone{n}.nii", f"lost{n}.nii", f"'c{n // 2}' is")
        )


def test_no_column_of_the_users_is_lost(read):
    (listed,) = read(',case,image,note,note,\n0,1,scans/a.nii,"two\r\n""lines"" , ok",b,\n')
    assert listed.case.columns == {
        "column 1": "0",
        "note": 'two\n"lines" , ok',
        "note column 5": "b",
    }


@pytest.mark.parametrize(
    "header",
    ["image_2,image", "Image 1,image_0", "FLAIR,t1c", "image_flair,image_t1c", "flair,image"],
)
def test_channels_go_by_number_or_by_the_models_names(read, header):
    (listed,) = read(f"case,{header}\n1,scans/b.nii,scans/a.nii", ["T1c", "FLAIR"])
    assert [path[-5] for path in listed.images] == ["a", "b"] and not listed.case.columns


def test_an_accent_may_be_stored_apart_from_its_letter(read, tmp_path):
    (tmp_path / "Mu\u0308ller.nii").touch()
    assert read("case,image\n1,M\xfcller.nii")[0].images == [f"{tmp_path}/Mu\u0308ller.nii"]


def test_a_channel_without_a_column_is_named(read):
    with pytest.raises(ScanError, match="a column for each of T1, T2, FLAIR"):
        read("case,t1,flair\n1,scans/a.nii,scans/b.nii", ["T1", "T2", "FLAIR"])


def test_a_name_is_never_a_path_and_no_two_share_a_file():
    names = ["a_b", "a/b", "a\\b", "../a_b", "/a_b", ".", "..", ".a_b", "é" * 200, "é" * 201]
    stems = [ManifestCase(name, None, {}).stem for name in names]
    assert len(set(stems)) == len(names) and stems[0] == "a_b"
    assert not [s for s in stems if set(s) & set("/\\") or s[0] == "." or len(s.encode()) > 160]


def test_a_case_that_the_locale_cannot_spell_is_named(read, tmp_path):
    read(CLEAN.replace("P 2", "Müller"))
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    call = ("monai-triton", "segment", "--manifest", tmp_path / "cases.csv", "--dry-run")
    assert (
        "line 3: the case has a name outside this locale" in run(*call, env=plain, status=1).stderr
    )


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("Patient ID,Path,Group\n7,scans/a.nii,case", {"Patient ID": "7", "Group": "case"}),
        ("MRN;StudyID;CT_Path\n7;1;scans/a.nii", {"MRN": "7", "StudyID": "1"}),
        (
            "Study ID:,1,Folder:,x\ncase,image,PatientID,Path,use\n7,scans/a.nii,8,b,no",
            {"PatientID": "8", "Path": "b", "use": "no"},
        ),
    ],
)
def test_the_users_names_count_only_where_ours_are_missing(read, content, columns):
    (listed,) = read(content)
    assert (listed.case.name, listed.images[0][-5], listed.case.columns) == ("7", "a", columns)


def test_a_cell_that_reads_like_a_columns_name_makes_no_header(read):
    content = "Study ID:,3\n,case,t1,flair,group,kind\n0,7,scans/a.nii,scans/b.nii,patient,MR"
    assert [listed.case.name for listed in read(content, ["T1", "FLAIR"])] == ["7"]
    content = "MRN,Path,a,b,c\n7,scans/a.nii,case,CT,DICOM"
    assert [listed.case.name for listed in read(content)] == ["7"]
