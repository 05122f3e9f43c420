"""Data files, as people save them."""

import json

import pytest
import torch
import transformers
from command_line import WORDS, text_model

from quantpass import errors
from quantpass.tools import samples

FIRST, SECOND = 'Café, "quoted"; and more', "A second text"
CHAT = [{"role": "user", "content": FIRST}, {"role": "assistant", "content": [{"type": "text", "text": SECOND}]}]


def lines(*records):
    return "\n".join(json.dumps(record, ensure_ascii=False) for record in records) + "\n"


def read(tmp_path, name, content, *fields, encoding="utf-8", tokenizer=None):
    (path := tmp_path / name).write_bytes(content.replace("\n", "\r\n").encode(encoding))
    return samples.Texts([path], fields).read(tokenizer)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", f"{FIRST}\n\n{SECOND}"),
        ("a.jsonl", lines({"text": FIRST, "id": 1}) + "\n  \n" + lines({"content": SECOND})),
        ("a.txt", lines({"prompt": FIRST}, SECOND)),
        ("a.json", json.dumps([{"text": FIRST, "url": "https://example.org/a"}, {"text": SECOND}], indent=1)),
        ("a.txt", json.dumps([FIRST, SECOND])),
        ("a.csv", f'id,Text,label\n1,"Café, ""quoted""; and more",0\n2,{SECOND},1\n'),
        ("a.CSV", f'id; text ;label;\n1;"Café, ""quoted""; and more";0;\n\n2; {SECOND};1;\n;;;\n'),
        ("a.tsv", f"text\tid\n{FIRST}\t1\n{SECOND}\t2"),
        ("a.csv", f"sep=|\nid|text\n1|{FIRST}\n2|{SECOND}\n"),
        ("a.csv", f'Some texts, of 2024\nA draft;;\n;;\nid;text;label\n1;"Café, ""quoted""; and more";0\n2;{SECOND};1'),
        ("a.csv", f'sep=,\nA title\ntext\n"Café, ""quoted""; and more"\n{SECOND}\n'),
        ("a.jsonl", lines({"text": FIRST}, {"text": None, "id": 2}, {"text": SECOND})),
    ],
)
def test_each_format_gives_the_same_text(tmp_path, name, content, encoding):
    assert read(tmp_path, name, content, encoding=encoding) == f"{FIRST}\n\n{SECOND}"


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        CHAT,
        {"conversations": [{"from": "human", "value": FIRST}, {"from": "gpt", "value": SECOND}]},
    ],
)
def test_a_chat_goes_through_the_models_template(tmp_path, record):
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model(tmp_path))
    assert read(tmp_path, "a.jsonl", lines(record), tokenizer=tokenizer) == f"{FIRST}\n{SECOND}"
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    assert read(tmp_path, "a.jsonl", lines(record, record), tokenizer=tokenizer).endswith(
        f"\n\n<user>{FIRST}<assistant>{SECOND}"
    )


def test_named_fields_are_joined(tmp_path):
    content = lines({"prompt": FIRST, "completion": SECOND, "note": "left out on purpose"})
    assert read(tmp_path, "a.jsonl", content, "prompt", "completion") == f"{FIRST}\n{SECOND}"


@pytest.mark.parametrize(
    ("name", "content", "fields", "message"),
    [
        ("a.jsonl", lines({"prompt": FIRST, "completion": SECOND}), [], "'prompt', 'completion'.*--text-field"),
        ("a.jsonl", lines({"text": FIRST}) + "\n" + lines({"label": 3}), [], "Line 3 of"),
        ("a.jsonl", lines({"text": FIRST}) + '{"text": "cut', [], "Line 2 of .* is not JSON"),
        ("a.json", '[\n"one",\n"two" "three"]', [], "Line 3 of .* is not JSON .Expecting ','"),
        ("a.jsonl", lines({"text": FIRST}), ["txet"], r"no field 'txet': its fields are \['text'\]"),
        ("a.json", json.dumps({"data": [{"text": FIRST}]}, indent=1), [], "'data'"),
        ("a.csv", f"1,{SECOND}\n2,{SECOND}\n", [], "first row of a table"),
        ("a.csv", f"{SECOND}\n", [], "first row of a table"),
        ("a.csv", "id,text\n1,one, two\n", [], "Line 2 .* in quotes"),
        ("a.csv", 'id,text\n1,"never closed\n', [], "is not CSV"),
        ("a.txt", SECOND, ["text"], "plain text"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, name, content, fields, message):
    with pytest.raises(errors.ModelError, match=message):
        read(tmp_path, name, content, *fields)


@pytest.mark.parametrize("extra", [0, 3, 11])
def test_no_token_of_any_file_is_dropped(tmp_path, extra):
    tokenizer, words = transformers.AutoTokenizer.from_pretrained(text_model(tmp_path)), WORDS[2 : 2 + 42 + extra]
    for name, some in (("a.txt", words[:5]), ("b.txt", words[5:])):
        (tmp_path / name).write_text(" ".join(some))
    batches = samples.padded_batches(tokenizer, samples.Texts([tmp_path / "a.txt", tmp_path / "b.txt"]), 3, 8)
    assert {ids.shape for ids, _ in batches} == {(3, 8)}
    seen = torch.cat([ids[:, 1:][mask[:, 1:] > 0] for ids, mask in batches])
    assert tokenizer.convert_ids_to_tokens(seen) == words
