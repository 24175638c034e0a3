from benchmarks.accuracy import leaks
from tests.data.sets import make_random_image


def run_benchmark(capsys, *arguments):
    leaks.main(list(arguments))
    return [line.split() for line in capsys.readouterr().out.splitlines()[1:]]


def test_leaks_prints_table_for_each_part(capsys, monkeypatch):
    monkeypatch.setattr(leaks, "FRAMES_PER_SCENE", 3)
    monkeypatch.setattr("sa_yolo.data.curation.stratification._SWAP_ROUNDS", 10)
    for seed in range(4):
        make_random_image(seed, (160, 120)).save(f"{seed}.jpg")
    reencoded, *_, unrelated = run_benchmark(capsys, "matches", ".")
    assert reencoded[-3:-1] == unrelated[-3:-1] == ["4", "0"]
    assert [row[-1] for row in run_benchmark(capsys, "crops", ".")[:4]] == ["4"] * 4
    assert [row[-2] for row in run_benchmark(capsys, "filmed", ".")] == ["0"] * 4  # leaked frames that are scored
    assert run_benchmark(capsys, "cost", "--photos=5")[-1] == ["megabytes", "in", "an", "export", "0.00"]
