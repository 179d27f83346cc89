from bench.soak import growth


def test_a_slow_leak_fails_the_soak_and_a_warm_up_does_not():
    warming = [(min(20 + n / 10, 35), 5, 3) for n in range(900)]
    leaking = [(30 + n / 50, 5 + n // 30, 3) for n in range(900)]
    assert growth(warming, judged=True) == []
    assert growth(leaking, judged=True) == ["memory (MiB) grew by 6.0", "open files grew by 10.0"]
    assert growth([], judged=False) == ["the long job ended before unhang could be measured"]
