import json

import pytest


@pytest.fixture
def run_check(run_seqtag, tmp_path):
    def get_messages(text, *options):
        (tmp_path / "a.txt").write_text(text)
        exit_code, output = run_seqtag("check", tmp_path / "a.txt", "--json", *options)
        assert exit_code == 0
        return [
            finding["message"].replace(f"{tmp_path}/", "")
            for finding in json.loads(output)["findings"]
        ]

    return get_messages


def test_type_conflict_is_reported_at_rarest_type(run_check):
    text = "New B-LOC\nYork I-LOC\n\n" * 3 + "in O\nNew B-ORG\nYork I-ORG\n"
    assert run_check(text) == ["a.txt:11: 'New York' is ORG here (1), but LOC (3, as at a.txt:1)"]


def test_untagged_phrase_is_reported_only_if_mostly_tagged(run_check):
    untagged, tagged = "in O\nMay O\n\n", "May B-PER\nleft O\n\n"
    assert run_check(untagged + tagged * 4) == [
        "a.txt:2: 'May' is untagged here (1), but PER (4, as at a.txt:4)"
    ]
    assert run_check(untagged * 2 + tagged * 4) == []
    assert run_check("May B-ORG\nLtd I-ORG\n\n" + tagged * 4) == []


def test_nested_types_and_pos_tags_are_not_conflicts(run_check):
    nested_record = {"text": "Oslo won", "label": [[0, 4, "LOC"], [0, 4, "ORG"]]}
    assert run_check(json.dumps(nested_record) + "\n") == []
    assert run_check("I PRON\nrun VERB\n\nthe DET\nrun NOUN\n") == []


def test_conflict_list_is_truncated_without_all_flag(run_check):
    text = "".join(f"w{index} B-LOC\nand O\nw{index} B-ORG\n\n" for index in range(50))
    text += "w49 B-LOC\nis O\n\n" * 5
    assert len(run_check(text)) == 20 and "'w49'" in run_check(text)[0]
    assert len(run_check(text, "--all")) == 50


@pytest.mark.parametrize(
    "first_type, second_type, are_synonyms",
    [
        ("PER", "person", True),
        ("ORG", "ORGANISATION", True),
        ("EVE", "event", True),
        ("creative-work", "CreativeWorks", True),
        ("PER", "PERCENT", False),
        ("PER", "percent", False),
        ("LOC", "LOCderiv", False),
        ("person", "person-actor", False),
    ],
)
def test_synonymous_types_are_reported(run_check, first_type, second_type, are_synonyms):
    messages = run_check(f"a B-{first_type}\nand O\nb B-{second_type}\n")
    assert [f"--label-map {second_type}={first_type}" in message for message in messages] == [
        True
    ] * are_synonyms


def test_long_file_name_is_not_wrapped(run_seqtag, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    file_name = "annotations-of-the-second-round-after-adjudication.conll"
    (tmp_path / file_name).write_text("Ana B-PER\nleft O\n")
    first_line, second_line, *_ = run_seqtag("check", tmp_path / file_name)[1].splitlines()
    assert first_line == file_name and "word column: 0, tag column: 1, scheme: IOB2" in second_line
