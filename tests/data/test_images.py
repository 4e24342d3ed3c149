import base64
import io
import json
import os

import datasets
import numpy as np
import pytest
import tiny
import transformers
import vision_models
from PIL import Image

import preftune
from preftune import InputError, data
from preftune.config import load_config
from preftune.core.images import ImageError, data_url, decode, encode, open_image
from preftune.scoring.cache import content_key
from preftune.setup.arguments import InMemory
from preftune.setup.policy import find_policy, read_corpus, with_images

ANSWERS = {"chosen": "good", "rejected": "bad"}
FIRST, SECOND = vision_models.image(0), vision_models.image(1, (16, 32))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision_models.saved_model(tmp_path_factory.mktemp("model"), "idefics3")


@pytest.fixture
def read(model, tmp_path):
    """Rows are written to a file beside `a.png` and `b.png`, unless they are `in_memory`."""
    FIRST.save(tmp_path / "a.png")
    SECOND.save(tmp_path / "b.png")

    def corpus(rows=None, in_memory=None, **settings):
        if rows is not None:
            settings["path"] = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        config = load_config(None, {"model": {"path": model}, "data": settings})
        spec, tokenizer = find_policy(config, InMemory(), 1)
        return read_corpus(config, spec.source, tokenizer, "data", rows=in_memory)

    return corpus


def user(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def said(text):
    return {"role": "assistant", "content": text}


PLACE, PATHS = {"type": "image"}, ["a.png", "b.png"]
URLS = [{"type": "image_url", "image_url": {"url": data_url(encode(one), "image/png")}} for one in (FIRST, SECOND)]
BASE64 = [base64.b64encode(encode(one)).decode() for one in (FIRST, SECOND)]
LAYOUTS = {
    "trl": {"prompt": [user(PLACE, PLACE, "w1")], "chosen": [said("good")], "rejected": [said("bad")], "images": PATHS},
    "trl with text": {"prompt": [{"role": "user", "content": "w1"}], "images": PATHS} | ANSWERS,
    "implicit prompt": {side: [user(*URLS, "w1"), said(text)] for side, text in ANSWERS.items()},
    "swift": {
        "messages": [{"role": "user", "content": "<image><image>w1"}, said("good")],
        "rejected_response": "bad",
        "images": PATHS,
    },
    "llama-factory": {"conversations": [{"from": "human", "value": "<image><image>w1"}], "images": PATHS}
    | {side: {"from": "gpt", "value": text} for side, text in ANSWERS.items()},
    "rlaif-v": {"question": "w1", "image": [{"bytes": None, "path": path} for path in PATHS]} | ANSWERS,
    "openai": {"input": {"messages": [user(*URLS, "w1")]}, "preferred_output": [said("good")]}
    | {"non_preferred_output": [said("bad")]},
    "paths in parts": {"prompt": [user(*({"type": "image", "image": path} for path in PATHS), "w1")]} | ANSWERS,
    "parts and a column": {"prompt": [user(*(PLACE | {"image": path} for path in PATHS), "w1")], "images": PATHS}
    | ANSWERS,
    "llama-factory v1": {"prompt": [user(*({"type": "image_url", "value": path} for path in PATHS), "w1")]} | ANSWERS,
    "anthropic": {"prompt": [user(*(PLACE | {"source": {"type": "base64", "data": one}} for one in BASE64), "w1")]}
    | ANSWERS,
    "ollama": {"prompt": [{"role": "user", "content": "w1", "images": BASE64}]} | ANSWERS,
    "qwen-vl": {"conversations": [{"from": "user", "value": "<img>a.png</img><img>b.png</img>w1"}]} | ANSWERS,
    "verl": {"prompt": "w1", "images": [{"image": path} for path in PATHS]} | ANSWERS,
    "numbered columns": {"prompt": "w1", "image_1": "a.png", "image_2": "b.png", "image_3": None} | ANSWERS,
    "another column": {"prompt": "w1", "image_paths": PATHS} | ANSWERS,
    "a list as text": {"prompt": "w1", "images": json.dumps(PATHS)} | ANSWERS,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_example_and_its_canonical_row_reads_back(read, layout):
    expected = read(in_memory=[{"prompt": "w1", "images": [FIRST, SECOND]} | ANSWERS])
    found = read([LAYOUTS[layout]])
    assert found.fingerprint == expected.fingerprint == read([found.canonical(0)]).fingerprint
    assert [open_image(image) for image in found[0].images] == [FIRST, SECOND]
    assert not found.audit.totals


def test_a_templated_prompt_gets_its_images_and_no_second_template(read):
    found = read(
        [
            {
                "prompt": "<s><user> <image><image>w1 </s><assistant>",
                "images": PATHS,
                "chosen": " good",
                "rejected": " bad",
            }
        ]
    )
    assert found.fingerprint == read([LAYOUTS["trl"]]).fingerprint == read([found.canonical(0)]).fingerprint


def test_a_part_and_a_column_that_disagree_are_refused(read):
    with pytest.raises(InputError, match="different images for one place"):
        read([LAYOUTS["parts and a column"] | {"images": PATHS[::-1]}])


@pytest.mark.parametrize(
    "setting", [{"max_pixels": 256}, {"size": {"shortest_edge": 64, "longest_edge": 256}}], ids=str
)
def test_either_spelling_of_qwens_bounds_holds_in_training_and_once_saved(tmp_path, setting):
    path = vision_models.saved_model(tmp_path / "model", "qwen3_vl")
    stored = json.loads((file := tmp_path / "model" / "processor_config.json").read_text())
    stored["image_processor"] |= {"min_pixels": 64, "max_pixels": 4096}
    file.write_text(json.dumps(stored))
    config, large = load_config(None, {"model": path, "data": {"processor": setting}}), vision_models.image(0, (64, 64))
    spec, tokenizer = find_policy(config, InMemory(), 1)
    corpus = read_corpus(config, spec.source, tokenizer, "data", rows=[{"prompt": "w1", "image": large} | ANSWERS])
    with_images(spec.source, config.data, tokenizer, corpus).processor.save(tmp_path / "model")
    grid = transformers.AutoImageProcessor.from_pretrained(path, backend="pil")(images=[large])["image_grid_thw"]
    assert corpus[0].images[0].slots == np.prod(np.asarray(grid)) // 4 == 4


def test_bytes_in_parquet_and_in_a_dataset_beside_rows_of_text(read, tmp_path):
    rows = [{"prompt": "w1", "image": "a.png"} | ANSWERS, {"prompt": "w2", "image": None} | ANSWERS]
    stored = datasets.Dataset.from_list([rows[0] | {"image": {"bytes": encode(FIRST)}}, rows[1]])
    stored = stored.cast_column("image", datasets.Image())
    stored.to_parquet(tmp_path / "rows.parquet")
    expected = read(rows).fingerprint
    assert read(path=str(tmp_path / "rows.parquet")).fingerprint == read(in_memory=stored).fingerprint == expected


def test_a_row_of_text_has_the_tokens_that_it_has_without_a_processor(read):
    rows = [{"prompt": "w1 <image>"} | ANSWERS]
    found = read(rows)
    assert (found[0].images, found.audit.totals) == ((), {"typed_marker": 1})
    plain = data.prepare(data.DataConfig(), tiny.tokenizer(), context=None, rows=[{"prompt": "w2"} | ANSWERS])
    assert read([{"prompt": "w2"} | ANSWERS]).fingerprint == plain.fingerprint


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_an_image_is_read_as_a_person_sees_it(read):
    turned, grey, palette = Image.Exif(), FIRST.convert("L"), FIRST.quantize(16)
    turned[0x0112] = 6
    clear = FIRST.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 8, 8))
    (on_white := FIRST.copy()).paste("white", (0, 0, 8, 8))
    cases = [
        (saved(FIRST.transpose(Image.Transpose.ROTATE_90), exif=turned), FIRST),
        (saved(FIRST, "BMP"), FIRST),
        (saved(FIRST.convert("CMYK"), "TIFF"), FIRST),
        (saved(clear), on_white),
        (saved(palette, "GIF"), palette.convert("RGB")),
        (saved(grey), grey.convert("RGB")),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey.convert("RGB")),
    ]
    corpus = read(in_memory=[{"prompt": "w1", "image": content} | ANSWERS for content, _ in cases])
    assert [open_image(example.images[0]).tobytes() for example in corpus] == [one.tobytes() for _, one in cases]
    assert corpus.audit.totals["duplicate"] == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "c.png"}, r"c\.png is not there.*data\.image_root"),
        ({"image": "rows.jsonl"}, r"rows\.jsonl is damaged"),
        ({"image": "cut.png"}, r"cut\.png cannot be read"),
        ({"image": "large.png"}, r"large\.png has 40 x 40 pixels.*data\.max_pixels"),
        ({"image": "film.gif"}, "several frames"),
        ({"image": "https://example.invalid/a.png"}, "none is fetched"),
        ({"image": 7}, "expected a path"),
        ({"image": "a.png", "prompt": "<image> w1 <image>"}, "given: 1; places for them in the prompt: 2"),
        ({"images": [], "prompt": "<image> w1"}, "given: 0"),
        ({"prompt": [user(PLACE, "w1")]}, "given: 0"),
        ({"images": ["a.png"], "rejected_images": ["b.png"]}, "`rejected_images`: it differs"),
        ({"chosen": [{"role": "assistant", "content": [URLS[0]]}]}, "an answer holds an image"),
    ],
)
def test_a_bad_image_is_a_bad_row_with_its_name(read, tmp_path, row, message):
    (tmp_path / "cut.png").write_bytes(encode(FIRST)[:200])
    vision_models.image(2, (40, 40)).save(tmp_path / "large.png")
    FIRST.save(tmp_path / "film.gif", save_all=True, append_images=[vision_models.image(3)])
    rows = [{"prompt": "w1", "image": "a.png"} | ANSWERS, {"prompt": "w1"} | ANSWERS | row]
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{message}"):
        read(rows, max_pixels=1000)
    assert read(rows, max_pixels=1000, invalid="drop").counts["dropped_malformed"] == 1


def test_keys_tell_images_and_processor_settings_apart(read, tmp_path):
    vision_models.image(5).save(tmp_path / "c.png")
    rows = [{"prompt": "w1", "image": name} | ANSWERS for name in ("a.png", "c.png", "a.png")]
    corpus = read(rows)
    assert [len(set(keys)) for keys in (corpus.prompt_keys, [content_key(e.prompt, None) for e in corpus])] == [2, 2]
    assert corpus.audit.totals["duplicate"] == 1
    assert data.shared_prompts(*(parts := data.split_holdout(corpus, 0.4, 0))) == 0 < min(map(len, parts))
    assert read(rows, processor={"do_normalize": False}).fingerprint != corpus.fingerprint
    with pytest.raises(InputError, match=r"Did you mean.*do_normalize"):
        read(rows, processor={"do_normalise": False})


def test_the_cache_notices_an_image_that_changes_or_arrives(read, tmp_path):
    rows = [{"prompt": "w1", "image": name} | ANSWERS for name in ("a.png", "c.png")]
    before = read(rows, invalid="drop")
    status = os.stat(tmp_path / "a.png")
    vision_models.image(5).save(tmp_path / "a.png")
    os.utime(tmp_path / "a.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match=r"a\.png has changed"):
        open_image(before[0].images[0])
    assert read(rows, invalid="drop").fingerprint != before.fingerprint
    FIRST.save(tmp_path / "c.png")
    assert len(read(rows, invalid="drop")) == 2
    (tmp_path / "other").mkdir()
    with pytest.raises(InputError, match=r"other/a\.png is not there"):
        read(rows, image_root=str(tmp_path / "other"))


def test_truncation_never_reaches_an_image(read):
    rows = [{"prompt": "w1", "image": "a.png", "chosen": "good w1 w2 w3", "rejected": "bad"}]
    whole = read(rows)[0].prompt
    assert read(rows, overlong="truncate", max_tokens=len(whole) + 2)[0].prompt.tolist() == whole.tolist()
    with pytest.raises(InputError, match="max_tokens"):
        read(rows, overlong="truncate", max_tokens=len(whole) - 4)


def test_check_shows_images_and_their_tokens(read, model, tiny_model, tmp_path, command):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [LAYOUTS["swift"], LAYOUTS["swift"] | {"images": PATHS[:1] * 2}])
    status, shown, _ = command("check", "--data", path, "--model", model)
    assert (status, "images: 4 in 2 rows, of which 2 are distinct" in shown) == (0, True)
    assert "[4 image tokens]" in preftune.check(data=path, model=model)["sample"]["prompt"]
    assert preftune.check(data=path, model=model)["lengths"]["picture"]["max"] == 12  # two tiles and the whole
    assert preftune.check(data=path)["prompts"] == 2
    with pytest.raises(InputError, match="line 1: the row has images, and the model has no image processor"):
        preftune.check(data=path, model=tiny_model)


def test_a_template_that_takes_only_parts_still_writes_plain_text():
    tokenizer, rows = tiny.tokenizer(), [{"prompt": "w1 w2"} | ANSWERS]
    expected = data.prepare(data.DataConfig(), tokenizer, context=None, rows=rows).fingerprint
    tokenizer.chat_template = tiny.TEMPLATE.replace(
        "{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}"
    )
    assert data.prepare(data.DataConfig(), tokenizer, context=None, rows=rows).fingerprint == expected


def test_deep_pixels_keep_their_shades_or_are_refused():
    def saved(values, kind):
        Image.fromarray(values).save(file := io.BytesIO(), kind)
        return file.getvalue()

    shades = np.array([[0, 0x4000, 0xFFFF]], np.uint16)
    assert np.asarray(decode(saved(shades, "PPM")))[0, :, 0].tolist() == [0, 64, 255]
    for values in (shades.astype(np.int32), shades.astype(np.float32) / 0xFFFF):
        with pytest.raises(ImageError, match="32 bits"):
            decode(saved(values, "TIFF"))


def test_images_in_a_column_that_is_not_read_are_not_left_out_silently(read, model, tmp_path):
    rows = [{"prompt": "<image> w1", "shot": "a.png"} | ANSWERS]
    with pytest.raises(InputError, match=r"shot.*data\.columns\.images"):
        read(rows)
    with pytest.raises(InputError, match=r"shot.*data\.columns\.images"):
        preftune.sample(model=model, data=[{"prompt": "<image> w1", "shot": "a.png"}], out=tmp_path / "o.jsonl")
    assert read(rows, columns={"images": "shot"}).has_images
    assert not read([{"prompt": "Put in an <image> for a.png", "chosen": "a.png", "rejected": "w2"}]).has_images
