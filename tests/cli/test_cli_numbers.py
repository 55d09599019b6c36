"""Numbers as people type them and spreadsheets save them."""

import pytest

import schedconv as sc
from schedconv.cli.typed import read_typed


@pytest.mark.parametrize(
    "text",
    [
        "0.5,1,-2;3,4,5",
        "0.5 1 -2; 3 4 5;",
        ".5, 1, -2\r\n\r\n3, 4, 5,\r\n",
        "0.5;1;-2\n3;4;5",
        "0,5;1;-2\n3;4;5",
        "0,5 1 -2; 3 4 5",
        "1/2\t1\t\u22122  # a note\n3\t+4\t5e0",
        "[[0.5, 1, -2],\n [3, 4, 5]]",
        "((0.5 1 -2) (3 4 5))",
        "[1 2 -4; 6 8 10] / 2",
        "0.5 1 -2 3 4 5",
        "array([[ 0.5,  1. , -2. ],\n       [ 3. ,  4. ,  5. ]], dtype=float32)",
        '"0.5","1","-2"\n"3","4","5"',
        '"0,5",1,-2\n3,4,5',
        '"0.5,1,-2"\n"3,4,5"',
        "'0.5 1 -2; 3 4 5'",
        "0.5 1 -2;\n3 4 5;",
        '[["0,5", "1", "-2"], ["3", "4", "5"]]',
        '"0,5",1,-2; 3,4,5',
        '"[0.5 1 -2; 3 4 5]"',
        "Filter\n======\n\uff10\uff0e\uff15\uff0c1,-2\n3,4,5",
        "0.5,\t1,\t-2,\n3,\t4,\t5",
        "\t0.5\t1\t-2\n\t3\t\t4\t5",
        "Filter (2 x 3), v2\nExported 2024-01-02 10:30\n\n0.5,1,-2\n3,4,5",
        ";Table 1;;\n;;;\n;x;y;z\n;0,5;1;-2\n;3;4;5\n;;;",
        "滤波器\n[[0.5, 1, -2],\n [3, 4, 5]]",
        "| a | b | c |\n|---|--:|---|\n| 0.5 | 1 | -2 |\n| 3 | 4 | 5 |",
    ],
)
def test_a_filter_reads_alike_however_it_was_typed(text):
    assert read_typed(text, (2, 3), "w").tolist() == [[0.5, 1, -2], [3, 4, 5]]


@pytest.mark.parametrize("text", ["1,2,1", "1;2;1", "1 2 1", "1\n2\n1", "1, 2, 1"])
def test_a_row_of_any_length(text):
    assert read_typed(text, (None,), "w").tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    ("text", "shape", "cause"),
    [
        ("1 2 3; 4 5", (2, 3), "row 2 has 2 numbers, and row 1 has 3"),
        ("1 2; 3 4; 5 6", (2, 3), "has 3x2 numbers, and is declared 2x3"),
        ("1,,3", (3,), "line 1 has an empty cell in column 2"),
        ("0,5 0,5", (None,), "may part numbers or be decimal"),
        ("1,000;2,000", (2,), "one for thousands"),
        ("1 2 1; 2 4 2 / 16", (2, 3), "would divide only the last number"),
        ("1/0", (), "divides by zero"),
        ("1 -1e999", (2,), "has -1e999, which is too large"),
        ("1/1e999", (), "too large"),
        ("[1e300 1] / 1e-300", (2,), "too large"),
        ("[1 2", (2,), "brackets"),
        ("[[[1 2] [3 4]] [[5 6] [7 8]]]", (None, None), "has 2x2 rows, and is declared anyxany"),
        ("[[[1] [2] [3]] [[4] [5] [6]]]", (3, 2, 1), "has 2x3 rows, and is declared 3x2x1"),
        ("[[[1 2]] [[3 4] [5 6] [7 8]]]", (2, 2, 2), "different numbers of rows"),
        ("1,(3),2", (3,), r"write -3, and not \(3\)"),
        ("1,2\n#N/A,4", (None, 2), "line 2 has '#N/A'"),
        ("1\t\t3\n\t5\t6", (None, None), "line 1 has an empty cell in column 2; write 0 or nan"),
        ("1\t2\t\n\t5\t6", (None, None), "line 1 has an empty cell in column 3"),
        ("1;2\n\n;4", (None, None), "line 3 has an empty cell in column 1"),
        ('"1","","3"\n"4","5","6"', (None, None), "line 1 has an empty cell in column 2"),
        ("1,\n2,3", (None,), "line 2 has 2 numbers, and line 1 has 1"),
        ('"1,234","2,500"\n"3,000",4', (2, 2), "line 1 has 1,234, .* as 1234, or write this one as 1,2340"),
        ("1.234;2\n3;4.500", (2, 2), "line 1 has 1.234, which may have a decimal point or one for thousands"),
        ("0.5;2\n3;4,5", (2, 2), "line 1 has 0.5 and line 2 has 4,5, whose decimal marks differ"),
        ("0,5;1,5\n2,5;3,5", (2, 4), "has 2x2 numbers"),
        ("0,5;1,25", (None, None), "row 1 has '0,5', whose marks may part numbers"),
        ("0,05\n0,25", (None, None), "line 1 has '0,05', whose marks may part numbers"),
        ("1,234.5 2,500.25\n3,000.5 4,100.75", (None, None), "line 1 has '1,234.5'"),
        ("1\xa0234\n2\xa0500", (None, None), "or for thousands"),
        ("oops,2\n3,4", (None, None), "line 1 has 'oops', .* start it with #"),
        ("weights: 1 2\n3 4", (None, None), "line 1 has 'weights:'"),
        ("top row: 1,2,\n3,4", (None, None), "line 1 has 'top row: 1'"),
        ("NA\n2\n3", (None,), "line 1 has 'NA'"),
        ("#DIV/0!\n2\n3", (None,), "line 1 has '#DIV/0!'"),
        ("1O\n2\n3", (None,), "line 1 has '1O'"),
        ("1,2\nTotal,3", (None, 2), "line 2 has 'Total'"),
        (",a,b\n0,1,2\n1,3,4", (None, None), "line 1 has no heading for column 1"),
        ("a,b,c\n1,2,\n3,4,", (None, None), "line 2 has an empty cell under 'c'"),
        ("a,b,note\n1,2,good\n3,4,bad", (None, None), "line 2 has 'good'"),
        ("100,200,300\n400,500,600", (None,), "has 2x3 numbers"),
        ("Edge filter", (None,), "line 1 has 'Edge'"),
        (" ", (1,), "no numbers"),
    ],
)
def test_a_filter_that_is_unclear_is_refused_with_the_cause(text, shape, cause):
    with pytest.raises(sc.ArgumentError, match=f"^w: .*{cause}"):
        read_typed(text, shape, "w")


@pytest.mark.parametrize(
    "text",
    [
        '"1,234.5","2,500,000"\n0.25,"-4,100"',
        '"1,234.5","25,00,000"\n0.25,"-4,100"',
        '"1.234,5","2.500.000"\n"0,25",-4.100',
        "1.234,5;2.500.000\n0,25;-4.100",
        "1,234.5\t2,500,000\n0.25\t-4,100",
        "1 234,5;2 500 000\n0,25;-4 100",
        "1\u202f234,5\t2\xa0500\xa0000\n0,25\t-4\xa0100",
        "1'234.5;2\u2019500\u2019000\n0.25;-4'100",
    ],
)
def test_thousands_stay_in_their_cells(text):
    assert read_typed(text, (None, None), "w").tolist() == [[1234.5, 2500000], [0.25, -4100]]


@pytest.mark.parametrize(
    ("text", "shape", "want"),
    [
        ("1,2\n3,4", (None, None), [[1, 2], [3, 4]]),
        ("1,2\n3,4", (None,), [1.2, 3.4]),
        ("1,2;3,4\n5,6;7,8", (None, None), [[1.2, 3.4], [5.6, 7.8]]),
        ("a;b\n1;2", (None, None), [[1, 2]]),
        ("100,200,300", (None,), [100, 200, 300]),
        ("'100 200 300'", (None,), [100, 200, 300]),
        ("100,200,300;400,500,600", (None, None), [[100, 200, 300], [400, 500, 600]]),
        ("1.234 2.500", (None,), [1.234, 2.5]),
        ("inf\n9007199254740993", (None,), [float("inf"), 2**53 + 1]),
    ],
)
def test_the_table_and_the_shape_settle_what_a_mark_means(text, shape, want):
    assert read_typed(text, shape, "w").tolist() == want


def test_a_title_is_skipped_with_a_note(capsys):
    assert read_typed("Edge filter\n\n1,2\n3,4\n", (None, None), "w").tolist() == [[1, 2], [3, 4]]
    assert capsys.readouterr().err == "note: w: line 1 is skipped as a title\n"


def test_nested_brackets_that_fit_the_shape():
    cube = [[[1, 2], [3, 4], [5, 6]], [[7, 8], [9, 10], [11, 12]]]
    assert read_typed(f"array({cube})", (1, 2, 3, 2), "w").tolist() == [cube]
    assert read_typed(str(cube[:1]), (None, None), "w").tolist() == cube[0]
