from mgdat_kit.utils.formatting import format_table


def test_names_are_left_aligned_and_numbers_right_aligned():
    assert format_table([["class", "AP"], ["ship", "7"]]) == "class  AP\nship    7"
    assert format_table([["1", "a"], ["22", "bb"]], left_aligned=[1]) == " 1  a\n22  bb"


def test_markdown_table_has_a_rule_and_escapes_its_delimiter():
    table = format_table([["class", "mAP"], ["a|b", "7"]], markdown=True)
    assert table.splitlines() == ["| class | mAP |", "| ---   | --- |", r"| a\|b  |   7 |"]


def test_control_characters_are_escaped_before_alignment():
    table = format_table([["a\x1b[2J\n", "1"], ["é\u202e", "2"]])
    assert table.splitlines() == [r"a\x1b[2J\n  1", r"é\u202e     2"]
