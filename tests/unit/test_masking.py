"""Secrets are found wherever they are typed, and nothing else is touched."""

import json
import os
import shlex
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from autotune.files import write_atomically
from autotune.masking import PLACEHOLDER, mask, scrub, scrubbed, secret_variables, unmasked, unmasked_command
from autotune.protocol import MAX_LOG_CHARS, Finding
from autotune.spec.presets import PRESETS
from autotune.trial import Outcome

FILES = [
    "hub_token: {}\n",
    "hub_token:   '{}'  # mine\r\nnext: 1\r\n",
    '\ufeffhf_hub_token: "{}"\n',
    "env:\n  WANDB_API_KEY: {}\n",
    "env: {{AWS_SECRET_ACCESS_KEY: {}, region: eu}}\n",
    "password: two {} words # c\n",
    "swanlab_api_key:\n  {}\n",
    "private_key: |\n  {}\n  more\nnext: 1\n",
    "mine: &mine {}\nhub_token: *mine\n",
    "api_keys: [{}]\n",
    "credentials:\n  login: {}\n",
    "args: [--hub_token, {}]\n",
    "# hub_token: {}\na: 1\n",
    "a: 1  # export HF_TOKEN={}\n",
    "uri: https://me:{}@example.org/x\n",
    "uri: https://example.org/x?access_token={}\n",
    'kwargs: \'{{"token": "{}"}}\'\n',
    'kwargs: "{{\\"apiKey\\": \\"{}\\"}}"\n',
    '{{"comet": {{"api_key":"{}"}}}}',
    'a: 1\n--- # deepspeed_config_file\n{{\n\t"api_key": "{}"}}',
]
SECRETS = st.from_regex(r"Zq[A-Za-z0-9_.+=-]{1,30}[a-z0-9]", fullmatch=True)


@pytest.mark.parametrize("template", FILES)
@given(secret=SECRETS)
def test_a_secret_in_a_file_is_masked_and_comes_back_as_typed(template, secret):
    text = template.format(secret)
    masked, secrets = mask(text)
    assert secret not in masked and list(secrets) == ["AUTOTUNE_SECRET_1"]
    assert unmasked(masked, secrets) == text and mask(masked) == (masked, {})
    assert yaml.safe_load(masked.partition("---")[0]).keys() == yaml.safe_load(text.partition("---")[0]).keys()


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12).map("Zq{}".format))
def test_any_secret_in_a_command_reaches_the_program_whole(secret):
    words = [f"DB_PASSWORD={secret}", "printf", "%s\\n", "--api_key", secret, f"--client-secret={secret}"]
    masked, secrets = mask(words)
    assert "Zq" not in str(masked) and [unmasked(word, secrets) for word in masked] == words
    printed = subprocess.check_output(["sh", "-c", unmasked_command(shlex.join(masked), secrets)])
    assert printed.decode() == "".join(f"{word}\n" for word in words[3:])


@given(st.lists(st.sampled_from([*"\"'\\:=,{}[]#&*|- \n", "token", "password", "--api_key", "Zq1", "hf_" + "A" * 12])))
def test_any_text_is_masked_once_and_comes_back(parts):
    masked, secrets = mask(text := "".join(parts))
    assert unmasked(masked, secrets) == text and mask(masked) == (masked, {})
    assert len(scrub(text, secrets.values())) <= len(text)


@pytest.mark.parametrize(
    "data",
    [
        "pad_token: PAD\neos_token: '</s>'\nmax_tokens: 100000\ntokenizer_type: Llama\ntokens: [a, b]\n",
        "special_tokens:\n  bos_token: <s>\n  custom_token: <|x|>\nuse_auth_token: true\nhub_token:\nseed: 1\n",
        "hub_token: ${HF_TOKEN}\nrun_name: hf_deepspeed_config\nnum_experts_per_token: 8\ntoken_file: a.txt\n",
        "template: |\n  {% set token = message.x %}{% if token == 'a' %}\nprompt: 'Password:'  # say 'x'\n",
        ["train.py", "--use_auth_token", "--bf16", "--eos_token", "END", "--token", "true", "PWD=/home"],
        {"label2id": {"PASSWORD": 3}, "image_token": "IMG", "url": "https://example.org:80/a@b"},
        PRESETS,
    ],
)
def test_settings_that_only_sound_like_secrets_stay(data):
    assert mask(data) == (data, {})


def test_a_secret_has_one_placeholder_wherever_it_stands_and_none_is_reused():
    job = {"name": "Zq1234567", "text": "a: AUTOTUNE_SECRET_1\ntoken: Zq1234567\n", "env": {"HF_TOKEN": "Zq2"}}
    masked, secrets = mask(job)
    assert secrets == {"AUTOTUNE_SECRET_2": "Zq2", "AUTOTUNE_SECRET_3": "Zq1234567"}
    assert masked["name"] == "AUTOTUNE_SECRET_3" and mask(dict(reversed(job.items())))[0] == masked
    assert PLACEHOLDER.findall(unmasked(masked["text"], secrets)) == ["AUTOTUNE_SECRET_1"]
    assert json.loads(mask('{"password": 123456}')[0]) == {"password": "AUTOTUNE_SECRET_1"}


def test_a_report_is_scrubbed_and_stays_valid():
    environ = {"AUTOTUNE_SECRET_1": "it''s mine", "WANDB_API_KEY": "Zq12", "A_PASSWORD": "cancelled", "HOME": "/home"}
    log = f"it's mine Zq12 /home hf_{'Ab' * 17} password=x".ljust(MAX_LOG_CHARS)
    finding = Finding(outcome=Outcome(state="cancelled", reason="bad key Zq12"), log=log)
    clean = scrubbed(finding, secret_variables(environ))
    assert clean.log.strip() == "*** *** /home *** password=*"
    assert (clean.outcome.state, clean.outcome.reason) == ("cancelled", "bad key ***")


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o400])
def test_a_file_has_its_mode_before_it_is_in_place(mode, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda file: seen.append(os.fstat(file).st_mode & 0o777))
    write_atomically(tmp_path / "file", "text", mode)
    assert seen == [mode] == [(tmp_path / "file").stat().st_mode & 0o777]
