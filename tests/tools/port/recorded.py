"""What the tests of `gs.record` and `gs.diff` share. It imports no framework."""

from tests.processes import ROOT

# From `fixture_model` in test_record.py, by the first release. It must never be made again.
VERSION_1 = ROOT / "tests" / "fixtures" / "recordings" / "version-1.safetensors"
# From `noisy_model` there. Nor must this one.
VERSION_2 = VERSION_1.with_name("version-2.safetensors")


def found(report, severity):
    return [(finding.code, finding.where) for finding in report.findings if finding.severity == severity]


def faulty(report):
    return [layer.name for layer in report.layers if not layer.ok]


def assert_clean(report):
    report.assert_ok(strict=True)
    assert (report.first, report.skipped) == (None, [])
