import numpy as np
import pytest

from tests.frontends.tensorflow import harness

tf = harness.tf
raw, strings = tf.raw_ops, tf.strings
WORDS = ["Hello, wide  World!\n", "", " naïve ÉTÉ 世界 ", "a-b_c 12.5\v[x]"]
BROKEN = [b"a\xffb\xe4\xb8", b"\x01\xc3\xa9\xf0\x9f"]
PATTERNS = r"""
    [!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\'] [[:punct:]] [^a-z\s] \w+ \W \s+ \pL+
    [\p{Lu}\d] \PL l* ^. .$ \b (?i)hello|été (?m)$ \Q[x]\E \x{4e16} []x]
    (?P<v>[aeiou])\B .{,2} .\z
"""

TABLE = {
    "measure": lambda x: (
        (strings.length(x), strings.length(x, "UTF8_CHAR"), strings.strip(x)),
        [
            op(x, code)
            for op in (strings.lower, strings.upper)
            for code in ("", "utf-8")
        ],
    ),
    "substrings": lambda x: [
        strings.substr(x + "abc", position, length, unit)
        for position, length in ((1, 5), (-3, 2), (3, -1), ([0, 1, 2, 3], [9] * 4))
        for unit in ("BYTE", "UTF8_CHAR")
    ],
    "join": lambda x: (
        strings.join([x, "-", x], "/"),
        [
            strings.reduce_join(tf.stack([x, x + "?"]), axis, axis == 0, "|")
            for axis in (None, 0, -1, [0, 1], [1, 0])
        ],
        strings.unsorted_segment_join(x, [2, 0, 2, 2], 4, "+"),
    ),
    "split": lambda x: (
        [
            raw.StringSplitV2(input=x, sep=sep, maxsplit=limit)
            for sep in ("", " ", "l")
            for limit in (-1, 0, 1)
        ],
        [
            raw.StringSplit(input=x, delimiter=delimiters, skip_empty=skip)
            for delimiters in ("", " ", ",-] ")
            for skip in (True, False)
        ],
    ),
    "n-grams": lambda x: [
        strings.ngrams(
            tf.RaggedTensor.from_row_splits(x, [0, 3, 3, 4], False), **kwargs
        )
        for kwargs in (
            {"ngram_width": [1, 2]},
            {"ngram_width": 3, "pad_values": ("<", ">")},
            {"ngram_width": 4, "pad_values": "_", "padding_width": 1},
            {"ngram_width": 3, "preserve_short_sequences": True},
        )
    ],
    "regex": lambda x: (
        [strings.regex_replace(x, pattern, r"<\0>") for pattern in PATTERNS.split()],
        strings.regex_replace(x, tf.constant(r"(\w)(z)?"), r"\\\2\1", False),
        [strings.regex_full_match(x, p) for p in (r".*\d.*", tf.constant("(?s)H.*"))],
    ),
    "bytes": lambda x: (
        tf.io.decode_raw(x, tf.uint8, fixed_length=6),
        tf.io.decode_raw(x, tf.int16, little_endian=False, fixed_length=4),
        tf.io.decode_raw(strings.substr(x + "abcd", 0, 4), tf.int32),
        (tf.io.encode_base64(x, True), tf.io.decode_base64(tf.io.encode_base64(x))),
    ),
    "crosses": lambda x: (
        tf.sparse.cross(
            [x[:, None], tf.SparseTensor([[1, 0]], np.int64([-3]), [4, 2])]
        ),
        tf.sparse.cross_hashed(
            [tf.stack([x, x + "s"], 1), -tf.ones([4, 1], tf.int64)], 97
        ),
        tf.sparse.cross_hashed([x[:, None]], hash_key=5),
    ),
}


@harness.parametrize(
    "name", TABLE, quick=["measure", "substrings", "join", "split", "regex", "bytes"]
)
def test_words(name):
    harness.check_stepwise(TABLE[name], WORDS)


@pytest.mark.slow
def test_no_strings():
    harness.check_stepwise(
        lambda x: [TABLE[n](x[:0]) for n in ("measure", "split", "regex")], WORDS
    )


def test_regular_expressions_on_text_that_is_not_utf8():
    def fn(x):
        return (
            [strings.regex_replace(x, p, r"<\0>") for p in [*PATTERNS.split(), ""]],
            strings.regex_replace(x, "a", b"\xfe"),
            [strings.regex_full_match(x, p) for p in ("(?s).*", r"\C*")],
        )

    surrogate, overlong = b"\xed\xa0\x80z", b"\xe0\x80\x80\xc0\x80"
    harness.check_stepwise(fn, np.array([*BROKEN, surrogate, overlong], object))


@pytest.mark.parametrize("pattern", [r"\p{Han}+", r"(?U)\w+", r"!(?m:$)", r"\C"])
def test_patterns_that_pythons_engine_lacks(pattern):
    harness.check_stepwise(lambda x: strings.regex_replace(x, pattern, r"<\0>"), WORDS)


@pytest.mark.parametrize(
    ("pattern", "rewrite", "message"),
    [("a(?=b)", "", "not supported: invalid perl"), ("a", r"\1", "invalid escape")],
)
def test_a_bad_pattern_or_rewrite_is_refused_quietly(pattern, rewrite, message, capfd):
    words = harness.as_array(WORDS)
    proto = harness.to_proto(
        lambda x: strings.regex_replace(x, pattern, rewrite), [words]
    )
    capfd.readouterr()
    with pytest.raises(NotImplementedError, match=message):
        harness.stepwise(harness.load(proto), [words])
    assert not capfd.readouterr().err


def test_hashes_of_every_length():
    def fn(x, numbers):
        return (
            strings.to_hash_bucket_fast(x, 2**62 + 1),
            strings.to_hash_bucket_strong(x, 2**62 + 1, [7, -9]),
            raw.StringToHashBucket(string_tensor=x, num_buckets=2**62 + 1),
            [tf.fingerprint(y) for y in (x, tf.reshape(x, [-1, 2]), numbers)],
        )

    data = np.random.default_rng(0).bytes(200)
    harness.check_stepwise(
        fn, np.array([data[:n] for n in range(200)], object), harness.floats(3, 2)
    )


def test_unicode():
    def fn(x, codes):
        return [
            (
                raw.UnicodeDecodeWithOffsets(input=x, input_encoding="UTF-8", **kwargs),
                raw.UnicodeDecode(input=x, input_encoding="utf8", **kwargs),
                strings.unicode_transcode(x, "UTF-8", "UTF-16-BE", **kwargs),
                raw.UnicodeEncode.__wrapped__(codes, [0, 1, 1, 5], "UTF-8", mode),
            )
            for mode in ("replace", "ignore")
            for kwargs in [{"errors": mode, "replace_control_characters": True}]
        ]

    harness.check_stepwise(
        fn,
        np.array([*WORDS, *BROKEN], object),
        np.int32([65, 0x4E16, 0xD800, 0x110000, 0xFFFE]),
    )


def test_numbers_as_text():
    def fn(x, n, text):
        options = [{}, {"precision": 2, "width": 9, "fill": "0"}, {"scientific": True}]
        return (
            [tf.as_string(x, **kwargs) for kwargs in (*options, {"shortest": True})],
            (tf.as_string(n), tf.as_string(n, width=4), tf.as_string(n > 2)),
            strings.format("{} and {}: {} {}", (x, n, n > 2, x[0])),
            strings.format(
                "{} {} {}", (text, text[0], tf.cast(x, tf.float64)), "{}", -1
            ),
            strings.to_number(["1.5", " -2e3 ", "inf", ".5", "+1", "0x10", "1e99"]),
            strings.to_number(["12", " -7"], tf.int64),
        )

    x = np.float32([1.5, -1 / 3, 1e10, 1e-7, 100])
    harness.check_stepwise(fn, x, np.arange(56).reshape(2, 4, 7), WORDS)


def test_text_from_data_runs_stepwise():
    harness.check(tf.as_string, np.int32([1, 2]), compiles=False)


ERRORS = {
    "number": lambda x: strings.to_number(x),
    "position": lambda x: strings.substr(x, 1, 1),
    "lengths": lambda x: tf.io.decode_raw(x, tf.uint8),
    "encoding": lambda x: strings.unicode_transcode(x, "UTF-8", "UTF-8", "strict"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    harness.check_raises(ERRORS[name], [b"", *BROKEN], compiles=False)
