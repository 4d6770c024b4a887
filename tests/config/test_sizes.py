import pytest

from config.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("1073741824", 1_073_741_824),
        ("9007199254740993", 9_007_199_254_740_993),
        ("100B", 100),
        ("1KB", 1_000),
        ("3mb", 3_000_000),
        ("2GB", 2_000_000_000),
        ("4.35GB", 4_350_000_000),
        ("1TB", 1_000_000_000_000),
        ("1KiB", 1_024),
        ("512MiB", 536_870_912),
        ("1.5 gib", 1_610_612_736),
        ("1k", 1_024),
        ("512m", 536_870_912),
        ("2G", 2_147_483_648),
        (".5Gi", 536_870_912),
    ],
)
def test_units_are_decimal_or_binary_as_written(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1", "1.5", "1e9", "1_000", "2 giga", "inf", "1GB2", "٣", "9" * 5000])
def test_other_text_is_not_a_size(text):
    with pytest.raises(ValueError):
        parse_size(text)


@pytest.mark.parametrize("text", ["1,5GB", "1,024"])
def test_a_comma_is_refused_as_ambiguous(text):
    with pytest.raises(ValueError, match="ambiguous"):
        parse_size(text)


def test_a_size_is_shown_in_the_largest_unit_that_it_fills():
    assert [format_size(size) for size in (0, 1023, 1024, 1_610_612_736)] == ["0 B", "1023 B", "1.0 KiB", "1.5 GiB"]
