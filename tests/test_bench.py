from bench.run import side_by_side


def test_lines_are_paired_by_their_wording_and_their_figures_divided():
    earlier = "2,048 ranks\nexplain   10.00 s  (80 MB)\nnamed one cause\n"
    now = "2,048 ranks\nexplain    5.00 s  (100 MB)\nnamed another\n"
    assert [" ".join(line.split()) for line in side_by_side(earlier, now, "abc")] == [
        "now 2,048 ranks",
        "now explain 5.00 s (100 MB)",
        "abc explain 10.00 s (80 MB)",
        "ratios 0.50 (5.00/10.00 s), 1.25 (100/80 MB)",
        "now named another",
        "abc named one cause",
    ]
