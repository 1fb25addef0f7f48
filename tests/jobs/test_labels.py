"""Label files as people have them."""

import pytest

from shoal import InputError
from shoal.jobs.postprocess.labels import read_labels

from support.jobs import write

NAMES = ("cat", "tench, Tinca tinca", "é 猫")


def read(content, classes):
    notices = []
    return read_labels(write("labels.txt", content), classes, notices.append), notices


@pytest.mark.parametrize(
    "text",
    [
        "{0}\n{1}\n{2}",
        "\ufeff{0}\r\n{1}\r\n{2}\r\n",
        "{0}\r{1}\r{2}\r",
        "\n {0} \n\n{1}\t\n{2}\n\n\n",
        "0 {0}\n1 {1}\n2 {2}\n",
        "\ufeff2  {2}\r\n0  {0}\r\n1  {1}\r\n",
        "0:{0}\n1: {1}\n2\t{2}\n",
        '{0}\r\n"{1}"\r\n{2}\r\n',
        'index,name\n0,{0}\n1,"{1}"\n2,{2}\n',
        '["{0}",\n"{1}",\n"{2}"]',
        '{{"2": "{2}",\n"0": "{0}",\n"1": "{1}"}}',
        '{{"{2}": 2, "{0}": 0, "{1}": 1}}',
        '{{"0": ["n01440764", "{0}"], "1": ["n01443537", "{1}"], "2": ["n01484850", "{2}"]}}',
        '{{"model_type": "vit", "id2label": {{"0": "{0}", "1": "{1}", "2": "{2}"}}}}',
        '[{{"id": 2, "name": "{2}"}}, {{"id": 0, "name": "{0}"}}, {{"id": 1, "name": "{1}"}}]',
        '{{"classes": ["{0}", "{1}", "{2}"]}}',
        "{{0: '{0}',\n 1: '{1}',\n 2: '{2}'}}",
        "# animals\nCLASSES = (\n'{0}',\n'{1}',\n'{2}',\n)",
        "{2} 2\n{0} 0\n{1} 1",
        '{2},2\n{0},0\n"{1}",1',
        "{2}: 2\n{0}: 0\n{1}: 1",
        "label\n{0}\n{1}\n{2}",
        ',0\n0,{0}\n1,"{1}"\n2,{2}',
        'index,mid,display_name\n0,/m/09x0r,{0}\n1,/m/0ytgt,"{1}"\n2,/m/01h8n0,{2}',
        "Animals;;\n;;\nName;Count;ID\n{2};7;2,0\n{0};80;0,0\n{1};9;1,0",
        "id,name\n0,{0}\n1,{1}\n2,{2}",
        "label\tcolour\n{0}\tred\n{1}\tblue\n{2}\tgreen",
        "2\tn01484850\t{2}\n0\tn01440764\t{0}\n1\tn01443537\t{1}",
        "{0};128;64;1\n{1};244;35;2\n{2};70;70;7",
    ],
)
def test_every_form_gives_the_same_names(text):
    assert read(text.format(*NAMES), 3) == (NAMES, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 a\n2 c", ("a", None, "c")),
        ("a\n\nc", ("a", None, "c")),
        ("7\n8\n9", ("7", "8", "9")),
    ],
)
def test_gaps_and_numbers_do_not_shift_the_names(text, expected):
    assert read(text, 3)[0] == expected


@pytest.mark.parametrize(
    "names",
    [
        ("cat", "2 euro", "dog"),
        ("1 cent", "2 cent", "5 cent"),
        ("1 cent", "1 euro", "2 cent", "2 euro"),
        ("1 star", "2 stars", "3 stars"),
        ("2 fingers", "0 fingers", "1 finger"),
        ("0 degrees", "90 degrees", "180 degrees", "other"),
        ("class 2", "class 0", "class 1"),
        ("Boeing 737", "Airbus 320", "Cessna 172"),
        ("[PAD]", "[UNK]", '"', "names"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
        ("???", "cat", "dog"),
    ],
)
def test_numbers_and_marks_may_be_part_of_the_names(names):
    assert read("\n".join(names), len(names)) == (names, [])


@pytest.mark.parametrize(
    "text", ["???\ncat\ndog", "0 ???\n1 cat\n2 dog", '["__background__", "cat", "dog"]']
)
def test_a_placeholder_that_the_model_does_not_count_is_left_out(text):
    labels, (notice,) = read(text, 2)
    assert labels == ("cat", "dog") and "left out" in notice


@pytest.mark.parametrize("line", ["name {}\n", "{0} name {0}\n"])
def test_a_thousand_labels_for_1001_classes_shift_with_a_notice(line):
    labels, (notice,) = read("".join(map(line.format, range(1000))), 1001)
    assert (labels[0], labels[1], labels[1000]) == ("background", "name 0", "name 999")
    assert "shifted by one" in notice


@pytest.mark.parametrize(
    ("content", "classes", "message"),
    [
        ("a\nb", 3, "has 2 labels, but the model has 3 classes"),
        ("a\n" * 1001, 1000, "has 1,001 labels"),
        ("", 3, "has 0 labels"),
        ("1 a\n2 b\n3 c", 3, "names class 3, but the model's 3 count from 0"),
        ("0 a\n1 b\n1 c", 3, "names class 1 twice"),
        ("0 a\n1 b\nc", 3, "numbers its labels, but not this line: 'c'"),
        ('{"0": "a",\n"1": "b",\n"2": "c"', 3, "neither valid JSON nor Python"),
        ('{"a": "b",\n"c": "d"}', 2, "has 'a' where a class number should be"),
        ('{"1": "a", "2": "b"}', 2, "names class 2"),
        ("a 1\nb 2\nc 3", 3, "names class 3"),
        ("0,cat,red\n1,dog,blue", 2, "several columns of text"),
        ("id,index,name\n0,1,cat\n1,0,dog", 2, "several columns of class numbers"),
        ("id,name\n0,cat\n,dog", 2, "has '' where a class number"),
        ("label\ncat\ndog", 3, "could be a header or a class"),
        ('```\n["a"]\n```', 3, "a line that is no label: '```'"),
        ("id,name\n0,\n1,", 2, "empty column of names"),
        ("names:\n- cat\n- dog", 3, "is YAML"),
        ("item {\n id: 1\n name: 'cat'\n}", 4, "label map"),
        ("cat\n\ndog", None, "has blank lines"),
        ("background\n" + "a\n" * 999, 1001, "has 1,000 labels"),
        ("a\nb\nc".encode("utf-16"), 3, "save it as UTF-8"),
    ],
)
def test_any_other_mismatch_is_refused(content, classes, message):
    with pytest.raises(InputError, match=message):
        read(content, classes)
