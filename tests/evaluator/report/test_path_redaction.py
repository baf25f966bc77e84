"""Shortening of model and file paths."""

from pplmeter.report.path_redaction import redact_paths, shorten_names


def test_short_names_are_unique_suffixes():
    names = ["/a/b/run1/final", "/a/b/run2/final", "/a/b/q4.gguf", "org/x", "/a/b/x"]
    expected = ["run1/final", "run2/final", "q4.gguf", "org/x", "b/x"]
    assert list(shorten_names(names).values()) == expected
    cached = "/hub/models--org--tiny-1B/snapshots/" + "ab" * 20
    assert shorten_names([cached]) == {cached: "tiny-1B@abababa"}
    prose = "bits/byte and/or 1 / 2 at https://example.org/a/b, <a>x</a>, org/x/y.gguf"
    assert redact_paths(prose) == prose
