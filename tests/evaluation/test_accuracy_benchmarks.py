from pathlib import Path

from PIL import Image

from benchmarks.accuracy import familiarity, label_agreement, thresholds


def test_threshold_benchmark_compares_all_rules(trained, scenes, capsys):
    thresholds.main([str(trained / "best.ckpt"), str(scenes), "--photos=3", "--draws=2", "--test"])
    rows = capsys.readouterr().out.splitlines()[1:]
    assert len(rows) == len(thresholds.RULES)
    assert float(rows[-1].split()[-4]) > 0.5, "the default's recall"


def test_ood_benchmark_reports_flagged_fraction(trained, scenes, capsys):
    Path("magenta").mkdir()
    Image.new("RGB", (64, 48), "magenta").save("magenta/a.jpg")
    familiarity.main(
        [str(trained / "best.ckpt"), str(scenes), "magenta", f"--site={scenes}", "--photos=4", "--draws=2"]
    )
    _, in_distribution, *_, site, out_of_distribution = capsys.readouterr().out.splitlines()
    assert (in_distribution.split()[-1], out_of_distribution.split()[-1]) == ("0.0%", "100.0%")
    assert site.split()[-2] == in_distribution.split()[-2] != "0.00", "the recall"


def test_label_agreement_unmirrors_each_copy(capsys):
    labels = {"a": "0.2 0.3", "ah": "0.8 0.3", "av": "0.2 0.7", "ad": "0.9 0.7", "unrelated": "0.5 0.5"}
    for directory in ("set/images", "set/labels"):
        Path(directory).mkdir(parents=True)
    for stem, centre in labels.items():
        Image.new("RGB", (200, 100)).save(f"set/images/{stem}.jpg")
        Path(f"set/labels/{stem}.txt").write_text(f"0 {centre} 0.2 0.2")
    Path("set/classes.txt").write_text("broken")
    label_agreement.main(["set"])
    assert capsys.readouterr().out.splitlines()[-1].split() == ["broken", "6", "0.67", "0.67", "1.00"]
