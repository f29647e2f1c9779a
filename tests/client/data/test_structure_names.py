from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrt.client.data.case import Case
from fedrt.client.data.structure_names import match_structure_names, parse_side, propose_aliases
from fedrt.shared.config.presets import STRUCTURES_BY_PRESET
from fedrt.shared.config.study import Study


def match_names(names, required_structures, **aliases):
    return match_structure_names(
        Case("p", "ct", "CT", SimpleNamespace(structures=names)), required_structures, aliases
    )


@pytest.mark.parametrize(
    ("name", "structure"),
    [
        ("spinal cord", "SpinalCord"),
        ("L_Parotid", "Parotid_L"),
        ("LEFTPAROTID", "Parotid_L"),
        ("Parotid_R", "RightParotid"),
        ("Parotid_R", "rightparotid"),
        ("Femoral Head Lt", "Femur_Head_L"),
        ("Seminal_Vesicles", "SeminalVes"),
        ("Mandible", "Bone_Mandible"),
    ],
)
def test_unambiguous_synonyms_match(name, structure):
    case = match_names(["Body", name], [structure])
    assert (case.structure_name_map, case.issues) == ({structure: name}, ())


@pytest.mark.parametrize(
    ("name", "structure"),
    [
        ("Breast_R", "Breast_L"),
        ("Breast", "Breast_L"),
        ("Parotid_L", "Parotid"),
        ("Prostata", "Prostate"),
        ("Prostate_DL", "Prostate"),
        ("Cord", "SpinalCord"),
        ("VB_1_L", "VB_L1"),
    ],
)
def test_ambiguous_names_do_not_match(name, structure):
    case = match_names([name], [structure])
    assert (case.structure_name_map, case.is_usable) == ({}, False)


def test_aliases_ignore_case_and_separators():
    case = match_names(["VESCICOLE SEM"], ["SeminalVes", "Rectum"], seminal_ves=["vescicole_sem"])
    assert (case.structure_name_map, case.is_usable) == ({"SeminalVes": "VESCICOLE SEM"}, True)


@pytest.mark.parametrize(
    "names", [["Prostate", "Prostata"], ["Prostata", "Prostate_DL"], ["Prostate", "Prostate"]]
)
def test_two_matching_names_make_the_case_unusable(names):
    case = match_names(
        [*names, "Rectum"], ["Prostate", "Rectum"], Prostate=["Prostata", "Prostate_DL"]
    )
    assert (case.structure_name_map, case.is_usable) == ({"Rectum": "Rectum"}, False)
    assert case.issues[0].code == "ambiguous-structure"
    assert all(name in case.issues[0].message for name in names)


def test_one_name_cannot_match_two_structures():
    case = match_names(
        ["Breast"], ["Breast_L", "Breast_R"], Breast_L=["Breast"], Breast_R=["Breast"]
    )
    assert not case.is_usable
    assert case.issues[0].code == "alias-conflict"
    assert "Breast_L and Breast_R" in case.issues[0].message


def test_aliases_are_proposed_for_italian_names():
    names = ["Prostata", "Prostate_DL", "Retto", "Vescica", "femoreSin", "FemoreDestro", "External"]
    names += ["FemoralHead (Left)_MBS", "PTV_Prostate", "optRectum", "Gallbladder", "Vescicole"]
    required_structures = ["Prostate", "Rectum", "Bladder", "Femur_Head_L", "SeminalVes", "Uterus"]
    assert propose_aliases(names, required_structures, {"rectum": ["retto"]}) == {
        "Prostate": ["Prostata", "Prostate_DL"],
        "Bladder": ["Vescica"],
        "Femur_Head_L": ["FemoralHead (Left)_MBS", "femoreSin"],
        "SeminalVes": ["Vescicole"],
    }


@pytest.mark.parametrize(
    ("name", "structure"),
    [
        ("Hüftkopf re", "Femur_Head_R"),
        ("Samenblasen", "SeminalVes"),
        ("SV_DL", "SeminalVes"),
        ("Sein G", "Breast_L"),
        ("Corazón", "Heart"),
        ("Borst rechts", "Breast_R"),
        ("Blader", "Bladder"),
    ],
)
def test_name_is_proposed_for_exactly_one_structure(name, structure):
    required_structures = [
        "Femur_Head_L",
        "Femur_Head_R",
        "SeminalVes",
        "Breast_L",
        "Breast_R",
        "Heart",
    ]
    assert propose_aliases([name], [*required_structures, "Bladder"], {}) == {structure: [name]}


@given(
    st.sampled_from(["Breast", "Mamma", "Sein", "Breastt"]),
    st.sampled_from(["R", "Right", "Rt", "Dx", "Rechts", "Droit", "D"]),
    st.sampled_from(["{0}_{1}", "{1} {0}", "{0}{1}", "{0} ({1})_2"]),
)
def test_right_side_name_never_matches_a_left_structure(organ, side, pattern):
    name = pattern.format(organ, side)
    assert (
        propose_aliases([name], ["Breast_L"], {})
        == match_names([name], ["Breast_L"]).structure_name_map
        == {}
    )


@pytest.mark.parametrize(
    ("side", "names"),
    [
        ("left", ["Breast_L", "LeftParotid", "LParotid", "femoreSin", "Lt Lung", "Lunge li"]),
        ("right", ["LUNG_R", "FemoreDestro", "Femur_Head_R_DL", "rightparotid"]),
        (None, ["Rectum", "Larynx", "Prostate_DL", "Lung_L+R", "VB_L2", "L5", "Sinus", ""]),
    ],
)
def test_parse_side_finds_exactly_one_side(side, names):
    assert [parse_side(name) for name in names] == [side] * len(names)


def test_an_alias_cannot_swap_left_and_right():
    assert match_names(
        ("FemoreSinistro",), ["Femur_Head_L"], Femur_Head_L=["FemoreSinistro"]
    ).is_usable
    assert not match_names(
        ("FemoreDestro",), ["Femur_Head_L"], Femur_Head_L=["FemoreDestro"]
    ).is_usable


def test_the_head_neck_preset_matches_openkbp_names():
    expected = ["Brainstem", "SpinalCord", "Mandible", "LeftParotid", "RightParotid"]
    case = match_names(["Larynx", *reversed(expected)], STRUCTURES_BY_PRESET["head-neck"])
    assert list(case.structure_name_map.values()) == expected


@pytest.mark.parametrize(
    ("name", "other_name"),
    [
        ("Brain~", "Brain"),
        ("Parotid~_L", "Parotid_L"),
        ("Lung+GTV", "Lung-GTV"),
        ("Lung_GTV", "Lung-GTV"),
        ("Lungs - ITV", "Lungs ITV"),
        ("PTV!_5000", "PTV_5000"),
        ("PTV-03", "PTV_03"),
        ("Heart^", "Heart"),
        ("Rectum&PTV", "Rectum PTV"),
    ],
)
def test_tg263_operators_distinguish_structures(name, other_name):
    for first, second in ((name, other_name), (other_name, name)):
        assert match_names([first], [second]).structure_name_map == {}
        assert match_names([first], ["Organ"], Organ=[second]).structure_name_map == {}
        assert match_names(["Organ"], [first], **{second: ["Organ"]}).structure_name_map == {}
        assert propose_aliases([first], [second], {}) == {}
    names = Study(structures=[name, other_name]).structures
    assert match_names(names, names).structure_name_map == {name: name, other_name: other_name}


@pytest.mark.parametrize(
    ("name", "structure"),
    [
        ("spinal-cord", "SpinalCord"),
        ("Parotid-L", "Parotid_L"),
        ("L-GTV", "GTV_L"),
        ("PTV-70", "PTV_70"),
        ("lung \N{EN DASH} gtv", "Lung-GTV"),
        ("Left Parotid~", "Parotid~_L"),
    ],
)
def test_separators_around_operators_are_ignored(name, structure):
    assert match_names([name], [structure]).structure_name_map == {structure: name}
