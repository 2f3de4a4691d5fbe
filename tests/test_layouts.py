import json
import logging

import dicom_builders
import numpy as np
import pytest
import SimpleITK as sitk
from cohort_builders import GRID, block, listed, noise, save, touch, zones

from pcaunet.cohort.case import Case, ReadOptions, Source
from pcaunet.cohort.find import find_cases
from pcaunet.cohort.images import read_dwi, read_image
from pcaunet.cohort.labels import read_labels
from pcaunet.errors import CaseError, PcaunetError


def found(folder, *names):
    return listed(find_cases(touch(folder, *names)))


def test_a_flat_folder_is_read_by_suffix(tmp_path):
    names = ["a.nii.gz", "a_seg.nii.gz", "b_0000.mha", "b_0001.mha", "b_0002.mha", "c_T2W.NRRD", "c_adc.nii"]
    names += ["c_hbv.mhd", "c_hbv.raw", "c_zones.nii", "c_t2w_lesion_mask.nii", "c_cor.mha"]
    assert found(tmp_path / "x_seg", *names, "._a.nii.gz", ".DS_Store", "notes.txt", "__MACOSX/d.nii") == {
        "a": {"t2w": "a.nii.gz", "gland": "a_seg.nii.gz"},
        "b": {"t2w": "b_0000.mha", "adc": "b_0001.mha", "hbv": "b_0002.mha"},
        "c": {"t2w": "c_T2W.NRRD", "adc": "c_adc.nii", "hbv": "c_hbv.mhd", "zones": "c_zones.nii"}
        | {"lesion": "c_t2w_lesion_mask.nii"},
    }


@pytest.mark.parametrize(
    "ids",
    [
        ["1.2.840.113619.2.55", "Müller 07 (follow-up)", "007", "NA"],
        ["scan_0000", "scan_0001", "scan_0002", "scan_0017"],
        ["ProstateX_0001", "ProstateX_0002"],
        ["scan", "first_scan", "my prostate", "b10", "p_2019"],
    ],
)
def test_ids_stay_as_they_are(tmp_path, ids):
    names = {case_id: f"{case_id}.nii.gz" for case_id in ids}
    assert found(tmp_path, *names.values()) == {case_id: {"t2w": name} for case_id, name in names.items()}


def test_numbers_that_could_be_channels_or_cases_are_not_guessed(tmp_path):
    with pytest.raises(PcaunetError, match="channels of one case or the T2W scans of several"):
        found(tmp_path, "case_0000.nii", "case_0001.nii")


def test_a_folder_for_each_role_or_for_each_case(tmp_path):
    assert found(tmp_path / "roles", "images/a_t2w.nii", "gland/a_t2w.nii", "lesions/a_mask.nii") == {
        "a": {"t2w": "a_t2w.nii", "gland": "a_t2w.nii", "lesion": "a_mask.nii"}
    }
    assert found(tmp_path / "cases", "p1/t2.nii", "p1/ep2d_ADC.nii", "p1/masks/lesion.nii", "p2/image.nii") == {
        "p1": {"t2w": "t2.nii", "adc": "ep2d_ADC.nii", "lesion": "lesion.nii"},
        "p2": {"t2w": "image.nii"},
    }
    assert listed(find_cases(tmp_path / "cases/p1")).keys() == {"p1"}
    assert listed(find_cases(tmp_path / "roles/images/a_t2w.nii")) == {"a": {"t2w": "a_t2w.nii"}}


@pytest.mark.parametrize(
    "names",
    [
        ["10000_1000000.mha", "10000_1000001.mha", "10001_1000002.mha", "10002_1000003.mha"],
        [f"sub-{p}/ses-{s}/anat/sub-{p}_ses-{s}_T2w.nii" for p, s in ("11", "12", "21", "31")],
        ["p1/after/t2.nii", "p1/before/t2.nii", "p2/before/t2.nii", "p3/before/t2.nii"],
    ],
)
def test_two_scans_of_one_patient_share_the_patient(tmp_path, names):
    first, second, *others = (case.patient for case in find_cases(touch(tmp_path, *names)))
    assert first == second and len({first, *others}) == 3


def test_nothing_is_dropped_in_silence(tmp_path, caplog):
    save(noise(), tmp_path / "a.nii")
    cases = find_cases(touch(tmp_path, "a.mha", "b_gland.nii", "c_sag.mha", "a_dce.nii", "d.hdr"))
    assert [case.case_id for case in cases] == ["a", "b", "c"]
    with pytest.raises(CaseError, match=r"could be this file or .*a\.mha"):
        read_image(cases[0].images["t2w"])
    with pytest.raises(CaseError, match="not an axial T2W"):
        read_image(cases[2].images["t2w"])
    assert "a_dce.nii" in caplog.text and "d.hdr" in caplog.text


def test_our_own_results_and_link_loops_inside_a_cohort_are_left_out(tmp_path):
    touch(tmp_path, "a.nii", "out/a/.pcaunet.json", "out/a/gland.nii.gz", "model/prior.nii.gz")
    (tmp_path / "model/plan.json").write_text('{"format_version": 1}')
    (tmp_path / "again").symlink_to(tmp_path)
    assert listed(find_cases(tmp_path)) == {"a": {"t2w": "a.nii"}}


def test_a_users_own_case_json_plan_json_or_lock_hides_no_case(tmp_path):
    touch(tmp_path, "a/t2w.nii", "a/case.json", "b/t2w.nii", "b/plan.json", "c/t2w.nii", "c/.sync.lock")
    dicom_builders.save(tmp_path / "d", dicom_builders.slices(1, "anatomy"))
    (tmp_path / "d/case.json").write_text('{"age": 64}')
    assert [case.case_id for case in find_cases(tmp_path)] == ["a", "b", "c", "d"]


def test_an_unusable_cohort_is_refused_with_the_cause(tmp_path):
    for path, cause in [
        (tmp_path / "absent", "does not exist"),
        (touch(tmp_path / "none", "notes.txt"), "holds no cases"),
        (touch(tmp_path / "twins", "a.nii", "A.nii"), "collides"),
        (touch(tmp_path, "scans.zip") / "scans.zip", "Unpack"),
    ]:
        with pytest.raises(PcaunetError, match=cause):
            find_cases(path)


def test_diffusion_comes_as_4d_with_b_values_or_as_a_file_for_each(tmp_path):
    volumes = [noise(seed=seed) for seed in range(3)]
    sitk.WriteImage(sitk.JoinSeries([volume.to_sitk() for volume in volumes]), tmp_path / "a_dwi.nii.gz")
    (tmp_path / "a_dwi.bval").write_text("50 400\t800\n")
    for b_value, volume in zip((50, 400, 800), volumes, strict=True):
        save(volume, tmp_path / f"b_dwi_b{b_value}.mha")
    save(volumes[0], tmp_path / "c_dwi.nii")
    joined, apart, lone = find_cases(touch(tmp_path, "a.nii", "b.nii", "c.nii"))
    for case in (joined, apart):
        by_b = dict(read_dwi(case.dwi)[0])
        assert all(np.array_equal(by_b[b].array, v.array) for b, v in zip((50, 400, 800), volumes, strict=True))
        assert case.available_channels() == ("t2w", "adc", "hbv")
    assert tmp_path / "a_dwi.bval" in joined.image_files()
    assert lone.available_channels() == ("t2w", "hbv")
    (tmp_path / "a_dwi.bval").write_text("50 400")
    with pytest.raises(CaseError, match="2 b-values for 3 volumes"):
        read_dwi(joined.dwi)


def describe(folder, **content):
    folder.mkdir(exist_ok=True)
    (folder / "dataset.json").write_text(json.dumps(content))


def test_an_nnunet_data_set_follows_its_channel_and_label_names(tmp_path, caplog):
    labels = {"background": 0, "Transition zone": 1, "PZ": 2, "tumour": 3}
    describe(tmp_path, channel_names={"0": "ADC", "1": "T2", "2": "Ktrans"}, labels=labels)
    mask = zones(front=1, back=2)
    mask.array[3, 12, 8] = mask.array[3, 5, 8] = 3
    save(mask, tmp_path / "labelsTr/p_001.nii.gz")
    touch(tmp_path, *(f"imagesTr/p_001_000{n}.nii.gz" for n in range(3)), "imagesTs/p_002_0001.nii.gz")
    [case] = find_cases(tmp_path)
    assert {name: source.path.name[-11:-7] for name, source in case.images.items()} == {"t2w": "0001", "adc": "0000"}
    read = read_labels(Case.model_validate_json(case.model_dump_json()), GRID)
    assert np.array_equal(read.gland.array, block().array) and np.array_equal(read.zones.array, zones().array)
    assert np.array_equal(read.lesion.array, mask.array == 3)
    assert "Ktrans" in caplog.text and "imagesTs" in caplog.text
    assert listed(find_cases(tmp_path / "imagesTs")) == {"p_002": {"t2w": "p_002_0001.nii.gz"}}


def test_nnunet_regions_and_files_listed_elsewhere(tmp_path):
    save(zones(), tmp_path / "elsewhere/mask.nii")
    entry = {"images": ["../elsewhere/scan.nii"], "label": "../elsewhere/mask.nii"}
    labels = {"background": 0, "whole prostate": [1, 2], "lesion": 2}
    describe(tmp_path / "set", channel_names={"0": "MRI"}, labels=labels, dataset={"x": entry})
    [case] = find_cases(tmp_path / "set/dataset.json")
    read = read_labels(case, GRID)
    assert case.images["t2w"].path.name == "scan.nii" and read.zones is None
    assert np.array_equal(read.gland.array, block().array) and np.array_equal(read.lesion.array, zones().array == 2)


def test_an_unknown_nnunet_label_needs_a_meaning_only_when_labels_are_read(tmp_path):
    describe(tmp_path, channel_names={"0": "T2"}, labels={"background": 0, "prostate": 1, "bladder": 2})
    save(zones(), tmp_path / "labelsTr/a.nii")
    with pytest.raises(CaseError, match="--structure 'bladder=CLASS'"):
        read_labels(find_cases(tmp_path)[0], GRID)
    [case] = find_cases(tmp_path, ReadOptions(structures={"Bladder": "ignore"}))
    assert np.array_equal(read_labels(case, GRID).gland.array, zones().array == 1)


def test_the_decathlon_has_4d_images(tmp_path):
    describe(tmp_path, modality={"0": "T2", "1": "ADC"}, labels={"0": "background", "1": "PZ", "2": "TZ"})
    save(zones(), tmp_path / "labelsTr/prostate_00.nii.gz")
    touch(tmp_path, "imagesTr/._prostate_00.nii.gz")
    both = sitk.JoinSeries([noise(seed=seed).to_sitk() for seed in (0, 1)])
    sitk.WriteImage(both, tmp_path / "imagesTr/prostate_00.nii.gz")
    [case] = find_cases(tmp_path)
    assert np.array_equal(read_image(case.images["adc"])[0].array, noise(seed=1).array)
    assert np.array_equal(read_labels(case, GRID).zones.array, zones().array)


def test_picai_takes_its_labels_and_marksheet_from_the_tree(tmp_path, caplog):
    ids, tree = ["10000_1000000", "10000_1000001", "10001_1000002"], tmp_path / "picai_labels"
    touch(tmp_path / "images", *(f"{i[:5]}/{i}_{kind}.mha" for i in ids[:2] for kind in ("t2w", "adc", "hbv", "cor")))
    expert = tree / "csPCa_lesion_delineations/human_expert"
    touch(expert, f"resampled/{ids[0]}.nii.gz", f"original/{ids[0]}.nii.gz", f"Pooch25/{ids[1]}.nii.gz")
    touch(tree, *(f"anatomical_delineations/whole_gland/AI/Bosma22b/{i}.nii.gz" for i in ids))
    marksheet = touch(tree / "clinical_information", "marksheet.csv") / "marksheet.csv"
    marksheet.write_text("patient_id,study_id,psa,psad,case_csPCa\n10000,1000000,7.7,,NO\n10000,1000001,,0.1,YES\n")
    for cohort in (tmp_path, tmp_path / "images"):
        cases = find_cases(cohort)
        assert [(case.case_id, case.cspca, case.psa) for case in cases] == [(ids[0], False, 7.7), (ids[1], True, None)]
        assert [case.labels["lesion"].path.parent.name for case in cases] == ["resampled", "Pooch25"]
        assert all(case.available_channels() == ("t2w", "adc", "hbv") and "gland" in case.labels for case in cases)
    assert any(record.levelno == logging.WARNING and "no scans" in record.message for record in caplog.records)
    assert [case.case_id for case in find_cases(tree)] == ids


def test_prostate158_has_its_zones_the_other_way_round(tmp_path):
    names = ["t2", "adc", "dwi", "t2_anatomy_reader1", "t2_tumor_reader1", "adc_tumor_reader1"]
    for part, number, files in [("train", 24, names), ("valid", 25, [*names[:4], None, "empty"])]:
        cells = [f"train/0{number}/{name}.nii.gz" if name else "" for name in files]
        for cell, volume in zip(cells, [noise()] * 3 + [zones(1, 2), block(), block(number == 24)], strict=True):
            if cell:
                save(volume, tmp_path / cell)
        (tmp_path / f"{part}.csv").write_text(f"ID,{','.join(names)}\n{number},{','.join(cells)}\n")
    for cohort, ids in [(tmp_path, ["24", "25"]), (tmp_path / "train", ["024", "025"])]:
        cases = find_cases(cohort)
        assert [case.case_id for case in cases] == ids
        positive, negative = (read_labels(case, GRID) for case in cases)
        assert np.array_equal(positive.zones.array, zones().array) and positive.warnings == ()
        assert positive.lesion.array.any() and not negative.lesion.array.any()
        assert cases[0].images["hbv"].path.name == "dwi.nii.gz"


def test_masks_beside_a_dicom_study_join_its_case(tmp_path):
    grid = dicom_builders.T2W_GRID
    dicom_builders.save(tmp_path / "p1", dicom_builders.slices(4, "t2_tse_tra"))
    sitk.WriteImage(sitk.DICOMOrient(block(grid=grid).to_sitk(), "LAS"), tmp_path / "p1/gland.nii.gz")
    study, converted = find_cases(touch(tmp_path, "p2.nii.gz"))
    assert (study.case_id, study.dicom.t2w.series, converted.case_id, converted.dicom) == ("p1", 4, "p2", None)
    assert np.array_equal(read_labels(study, grid).gland.array, block(grid=grid).array)
    series, _ = read_image(Source(path=tmp_path / "p1/SE4"))
    assert series.grid.matches(grid) and np.array_equal(series.array, dicom_builders.T2W)


def test_a_real_seg_serves_the_label_columns(real_data, tmp_path):
    folder = real_data / "dicom/ge_adc_with_seg"
    (tmp_path / "cases.csv").write_text(f"case_id,adc,gland,lesion\na,{folder}/ADC,{folder}/seg,{folder}/seg/1-1.dcm")
    [case] = find_cases(tmp_path)
    adc, _ = read_image(case.images["adc"])
    labels = read_labels(case, adc.grid)
    gland, lesion = labels.gland.array > 0, labels.lesion.array > 0
    assert labels.zones is None and lesion.any() and gland[lesion].all()
    assert adc.array[gland].mean() > 3 * adc.array[~gland].mean()


def test_the_real_picai_labels_are_a_cohort_without_scans(real_data):
    cases = find_cases(real_data / "picai_labels")
    assert (len(cases), sum(case.cspca for case in cases), len({case.patient for case in cases})) == (1500, 425, 1476)


def test_real_dicom_is_found_as_a_tree_and_through_a_manifest(real_data, tmp_path):
    first, second = find_cases(real_data / "dicom/prostatex")
    assert [(case.case_id, case.dicom.t2w.series) for case in (first, second)] == [
        ("ProstateX-0000", 4),
        ("ProstateX-0001", 10),
    ]
    (tmp_path / "cases.csv").write_text(
        "case_id,dicom,t2w,t2w_series\n"
        f"a,{real_data}/dicom/prostatex/ProstateX-0001,,6\nb,{real_data}/dicom/prostatex,,\n"
        f"c,,{first.dicom.t2w.files()[0].parent},\n"
    )
    chosen, both, series = find_cases(tmp_path / "cases.csv")
    assert chosen.dicom.t2w.series == 6 and chosen.patient == second.patient
    assert "2 DICOM studies" in both.problem
    itks = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series.images["t2w"].path)))
    assert np.array_equal(read_image(series.images["t2w"])[0].array, sitk.GetArrayFromImage(itks))
