import re

import jax
import numpy as np
import pytest

import adapters
import convergence
import data_parallel
import finetune
import flow
import generate
import gpt2
import jaxform as jf
import packed
import patching
import transport


def table(output):
    starts = "loss", "working", "time"
    rows = [line for line in output.splitlines() if line.startswith(starts)]
    return {row[:28].strip(): re.sub(" (MB|s)", "", row[28:]).split() for row in rows}


def test_the_demo_trains_a_fresh_model_when_there_is_no_network(monkeypatch, capsys, tmp_path):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(gpt2, "fetch", offline)
    text = tmp_path / "text"
    text.write_text("\r\n\r\n".join(x[:90] for x in finetune.reference_prose()), "utf-8-sig")
    finetune.main(["--steps", "3", "--length", "256", "--batch", "4", "--text", str(text)])
    output = capsys.readouterr().out
    assert "is the network down?" in output
    assert "A CPU gains no speed" in output
    rows = table(output)
    first, last = (np.float32(rows[f"loss at step {i}"]) for i in (1, 3))
    assert last == pytest.approx(last[0], rel=1e-2)
    assert (last < first).all()
    assert last[1] == pytest.approx(last[0], abs=2e-4)
    plain, *ours = map(float, rows["working memory of a step"])
    assert max(ours) < plain
    assert len([*map(float, rows["time of a step"])]) == 4


@pytest.mark.download
def test_generating_with_a_cache_gives_the_tokens_of_the_whole_model(distilgpt2):
    params, tokens = distilgpt2
    run = jax.jit(jf.autocast(generate.generate), static_argnums=3)
    sample = lambda *options: run(params, tokens[None, :9], jax.random.key(0), 5, *options)[0]
    greedy = sample(0.0, generate.END_OF_TEXT).tolist()
    logits = jax.jit(gpt2.forward)(params, np.concatenate([tokens[:9], greedy[:-1]]))
    assert greedy == logits.argmax(-1)[8:].tolist()
    assert sample(0.0, greedy[2]).tolist() == greedy[:2] + [greedy[2]] * 3
    assert sample(2.0, generate.END_OF_TEXT).tolist() != greedy


def test_transport_is_that_of_plain_jax_and_nearly_exact(capsys):
    moved, args = transport.main(["--points", "2100"])
    output = capsys.readouterr().out
    plain, fused = map(int, re.findall(r"(\d+) MB", output))
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", output).groups())
    assert fused < plain and after < before / 5
    np.testing.assert_allclose(moved, jax.jit(transport.transport)(*args), atol=1e-3)


def test_packed_documents_do_not_see_each_other():
    params, (tokens, documents) = packed.init(jax.random.key(0)), packed.pack(512, seed=0)
    losses = jax.jit(jf.fuse(packed.token_losses))
    changed = np.where(documents == 0, 0, tokens)
    before, after = (losses(params, x, documents) for x in (tokens, changed))
    np.testing.assert_allclose(*(x[documents[1:] > 1] for x in (before, after)), rtol=1e-5)
    assert not np.allclose(before, after)


def test_training_on_packed_documents():
    losses, plain, fused = packed.main(["--length", "4096", "--steps", "6"])
    assert losses[-1] < 0.9 * losses[0]
    assert fused < plain / 4


def test_the_demo_names_a_bad_folder_or_file(tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"tokenizer\.json is missing"):
        finetune.main(["--model", str(tmp_path)])
    (tmp_path / "binary").write_bytes(b"\xff\xfe\x00")
    with pytest.raises(SystemExit):
        finetune.main(["--text", str(tmp_path / "binary")])
    assert "as UTF-8" in capsys.readouterr().err


def test_adapters_learn_across_a_resume(tmp_path):
    params = adapters.with_adapters(gpt2.random_params(256, 64, depth=1, context=adapters.LENGTH))
    sentences = [list(b"the tide turns again"[: 5 + i]) for i in range(16)]
    first, middle, last = adapters.train(params, sentences, 6, tmp_path)
    assert first > middle > last


def test_bfloat16_converges_as_float32_does(tmp_path):
    plot = tmp_path / "curves.png"
    scores = convergence.main(["--seeds", "1", "--steps", "100", "--plot", str(plot)])
    assert min(min(s) for s in scores.values()) > 0.9
    assert plot.stat().st_size


def test_float16_learns_only_with_a_loss_scale(tmp_path):
    scores = data_parallel.main(["--steps", "60", "--plot", str(tmp_path / "curves.png")])
    assert jax.device_count() > 1
    assert scores["no scale"] < 0.3 < 0.9 < scores["dynamic scale"]


def test_the_flow_learns_a_normalised_density(tmp_path):
    loss, mass = flow.main(["--steps", "300", "--plot", str(tmp_path / "flow.png")])
    assert loss < 1.5  # The best normal distribution gets 1.9.
    assert mass == pytest.approx(1, abs=0.02)


@pytest.mark.download
def test_patching_distilgpt2():
    high, low, patched = patching.main([])
    assert low < 0 < patched[0]
    assert patched[0] == pytest.approx(high, rel=0.3)
    assert patched[-1] == pytest.approx(low, abs=1e-3)  # No later layer reads that word.
