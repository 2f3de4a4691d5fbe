import openpyxl
import pytest
from cohort_builders import listed, touch

from pcaunet.cli.reading import read_options
from pcaunet.cohort.case import Case, ReadOptions
from pcaunet.cohort.find import find_cases
from pcaunet.cohort.images import read_image
from pcaunet.cohort.labels import read_labels
from pcaunet.errors import CaseError, PcaunetError

CLEAN = "case_id,patient_id,t2w,lesion:histology,cspca,psa\n007,P1,scans/a.nii,h.nii,1,7.5\nNA,P1,scans/ü.nii,,0,\n"


def cases_of(folder, text, options=ReadOptions()):  # noqa: B008
    (folder / "cases.csv").write_bytes(text.encode())
    return find_cases(folder / "cases.csv", options)


def test_a_manifest_gives_its_cases_as_typed(tmp_path, monkeypatch):
    first, second = cases = cases_of(tmp_path, CLEAN)
    assert listed(cases) == {"007": {"t2w": "a.nii", "lesion:histology": "h.nii"}, "NA": {"t2w": "ü.nii"}}
    assert (first.cspca, first.psa, second.cspca, second.psa) == (True, 7.5, False, None)
    assert first.patient == second.patient and "P1" not in first.model_dump_json().replace(str(tmp_path), "")
    assert first.image_files() == (tmp_path / "scans/a.nii",) and first.label_files() == (tmp_path / "h.nii",)
    assert Case.model_validate_json(first.model_dump_json()) == first
    monkeypatch.chdir(tmp_path)
    assert find_cases("cases.csv") == find_cases(".") == cases


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace("7.5", "7,5"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n").replace("scans/", "scans\\"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("psa\n", "psa\n,,,,0 or 1,ng/mL\n") + "Total,,,,1,7.5\n",
        CLEAN.replace("case_id,patient_id,t2w", "Case ID,Patient-ID,T2W path").replace("psa", "PSA (ng/mL)"),
        "Cohort of 2024,,\n\n" + CLEAN.replace("\n", ",,\n,,,,\n\n"),
        CLEAN.replace("007", '="007"').replace("7.5", '"7,5"').replace(",1,", ",TRUE,").replace(",,0,", ",N/A,0.0,-"),
        CLEAN.replace("\nNA", "\n# second batch\n" + CLEAN.splitlines()[0] + "\nNA"),
        "".join(f"{note},{line}\n" for note, line in zip(("note", '"a,\nb"', ""), CLEAN.splitlines(), strict=True)),
    ],
)
def test_a_manifest_as_a_spreadsheet_saves_it_gives_the_same_cases(tmp_path, text):
    assert cases_of(tmp_path, text) == cases_of(tmp_path, CLEAN)


@pytest.mark.parametrize("cell", ["1,250.5", "1.250,5", "1\u202f250,5", "1250.5 ng/mL", "1.2505E+03"])
def test_psa_in_any_spelling(tmp_path, cell):
    assert cases_of(tmp_path, f"case_id;t2w;psa\na;a.nii;{cell}\n")[0].psa == 1250.5


def test_a_workbook_gives_the_same_cases(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    header = CLEAN.splitlines()[0].split(",")
    for row in (
        ["Title"],
        [],
        header,
        [7, "P1", "scans/a.nii", "h.nii", True, 7.5],
        ["NA", "P1", "scans/ü.nii", None, 0],
    ):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "cases.xlsx")
    assert find_cases(tmp_path / "cases.xlsx") == cases_of(tmp_path, CLEAN)
    book.copy_worksheet(sheet)
    book.save(tmp_path / "cases.xlsx")
    with pytest.raises(PcaunetError, match="2 sheets"):
        find_cases(tmp_path / "cases.xlsx")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,file\na,a.nii\n", "no header row with case_id"),
        ("case_id,t2w\n", "holds no cases"),
        ("case_id,age\na,70\n", "names no files"),
        ("case_id,t2w\na,a.nii\na,b.nii\n", "'a' is listed twice"),
        ("case_id,t2w\n../a,a.nii\n", "would leave the output folder"),
        ("case_id,t2w\n..,a.nii\n", "would leave the output folder"),
        ("case_id,t2w\na,a.nii\n,b.nii\n", "row 3 .* has no case_id"),
        ("case_id,t2w,T2\na,a.nii,b.nii\n", "both give t2w"),
        ("case_id,t2w,lesoin\na,a.nii,b.nii\n", "If it means lesion"),
        ("case_id,t2w,pateint_id\na,a.nii,1\n", "If it means patient_id"),
        ('case_id,t2w,note\na,a.nii,"open\nb,b.nii,\n', "quote"),
    ],
)
def test_a_fault_of_the_whole_manifest_is_named(tmp_path, text, cause):
    with pytest.raises(PcaunetError, match=cause):
        cases_of(tmp_path, text)


def test_another_encoding_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "cases.csv").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(PcaunetError, match="CSV UTF-8"):
        find_cases(tmp_path)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [("maybe,1", "cspca 'maybe'"), ("1,<0.1", "psa '<0.1'"), ('1,"1,234"', "1.234 or 1234"), ("1,7,5", "more cells")],
)
def test_a_bad_cell_fails_its_case_alone(tmp_path, cells, cause):
    bad, good = cases_of(tmp_path, f"case_id,t2w,cspca,psa\na,a.nii,{cells}\nb,b.nii,1,2\n")
    with pytest.raises(CaseError, match=f"row 2 .*{cause}"):
        read_labels(bad, None)
    assert good.problem is None
    with pytest.raises(CaseError, match="does not exist"):
        read_image(good.images["t2w"])


def test_a_row_overrides_the_options(tmp_path):
    options = read_options(labels_by_index=True, structures=["GTV=1=Lesion"], series=["adc=7", "t2w=tra"])
    text = "case_id,t2w,t2w_series,labels_by,adc_unit,simulated\na,a.nii,4,position,1.00E-03,yes\nb,b.nii\n"
    first, second = cases_of(tmp_path, text, options)
    common = {"structures": {"GTV=1": "lesion"}}
    assert first.options == ReadOptions(labels_by="position", adc_unit="1e-3", series={"adc": 7, "t2w": 4}, **common)
    assert second.options == ReadOptions(labels_by="index", series={"adc": 7, "t2w": "tra"}, **common)
    assert first.simulated and not second.simulated


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"labels_by_index": True, "labels_by_position": True}, "exclude each other"),
        ({"structures": ["gland"]}, "NAME=CLASS"),
        ({"structures": ["CTV=organ"]}, "'gland', 'pz'"),
        ({"series": ["t1=4"]}, "'t2w', 'adc'"),
        ({"adc_unit": "m2/s"}, "mm2/s"),
    ],
)
def test_a_wrong_reading_option_names_the_right_ones(flags, cause):
    with pytest.raises(PcaunetError, match=cause):
        read_options(**flags)


def test_a_folder_takes_facts_from_a_table_and_refuses_to_choose_between_manifests(tmp_path):
    touch(tmp_path, "a.nii", "~$open.xlsx")
    (tmp_path / "clinical.csv").write_text("case_id,psa,adc\na,4.5,850\n")
    assert [(case.psa, case.available_channels()) for case in find_cases(tmp_path)] == [(4.5, ("t2w",))]
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).write_text(CLEAN)
    with pytest.raises(PcaunetError, match=r"several manifests: test\.csv, train\.csv"):
        find_cases(tmp_path)


@pytest.mark.parametrize("case_id", ["unfinished.csv", ".pcaunet"])
def test_an_id_that_the_output_folder_needs_is_refused(tmp_path, case_id):
    with pytest.raises(PcaunetError, match="name of an output file"):
        cases_of(tmp_path, f"case_id,t2w\n{case_id},a.nii")
