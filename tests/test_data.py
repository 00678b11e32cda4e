import pytest
import tiny
import torch

from pipeline.data.text import text_rows
from pipeline.errors import UserError
from pipeline.stages import calibrate
from pipeline.tensorfiles import load_tensors

TOKENIZER = tiny.byte_level_tokenizer()


def rows_of(tmp_path, content, rows=6, length=16, tokenizer=TOKENIZER):
    (tmp_path / "text.txt").write_bytes(content)
    return text_rows(tmp_path / "text.txt", tokenizer, rows, length)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_uneven_lines_all_count_however_the_file_is_saved(tmp_path, encoding, newline):
    found = rows_of(tmp_path, tiny.text().replace("\n", newline).encode(encoding))
    assert found.flatten().tolist() == TOKENIZER(tiny.text()).input_ids[:96]


def test_each_row_has_exactly_one_start_token(tmp_path):
    content = "".join(f"<s>{line}\n" for line in tiny.text().splitlines()).encode()
    found = rows_of(tmp_path, content, tokenizer=tiny.byte_level_tokenizer(bos=True))
    assert found[:, 0].eq(0).all()
    assert found[:, 1:].ne(0).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds 0 tokens"),
        (b"a\nb\n", "holds 4 tokens.*need 96"),
        (tiny.text().encode("utf-16-le"), "UTF-8"),
        ("café ".encode("cp1252") * 99, "UTF-8"),
    ],
)
def test_unusable_text_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        rows_of(tmp_path, content)


def test_only_the_start_of_a_long_file_is_read(tmp_path):
    assert rows_of(tmp_path, tiny.text(4000).encode() + b"\xff\xfe").shape == (6, 16)


@pytest.mark.parametrize("sampled", [True, False])
def test_the_three_splits_share_no_row(project, sampled):
    run = project.open(*["data.path=null"] * sampled)
    splits = load_tensors(calibrate.execute(run) / calibrate.TOKENS)
    assert {k: len(v) for k, v in splits.items()} == {"fit": 12, "search": 4, "report": 4}
    assert len(torch.cat(list(splits.values())).unique(dim=0)) == 20


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_sampled_text_follows_the_models_own_distribution(project, precision):
    run = project.open(
        "data.path=null", "data.report_samples=40", f"calibrate.precision={precision}"
    )
    reference = calibrate.reference(run, "report")
    logs = torch.stack([reference.log_probabilities(row, slice(0, -1)) for row in range(40)])
    surprise = -logs.gather(2, reference.ids[:, 1:, None]).mean()
    entropy = -(logs.exp() * logs).sum(-1).mean()
    assert float(surprise) == pytest.approx(float(entropy), abs=0.06)
