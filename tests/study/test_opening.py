import os

import pytest

from panoptes.core.calls import Price
from panoptes.core.errors import InputError
from panoptes.core.specs import FamilySpec
from panoptes.study.folder import open_study
from panoptes.study.toml import read_toml

MODEL = '[models.a]\nmodel = "sim/a"\n'
KEY = "sk-" + "x" * 30


def opened(root, text=MODEL, env=None):
    root.mkdir(exist_ok=True)
    (root / "study.toml").write_bytes(text.encode())
    if env is not None:
        (root / ".env").write_bytes(env.encode())
    return open_study(root)


def test_a_spec_saved_on_windows_reads_the_same(tmp_path):
    text = "epochs = 2\n" + MODEL
    assert opened(tmp_path, "\ufeff" + text.replace("\n", "\r\n")) == opened(tmp_path, text)
    assert open_study(tmp_path / "study.toml").root == tmp_path


def test_any_toml_file_may_state_its_format(tmp_path):
    (file := tmp_path / "price.toml").write_text("format = 1\ninput = 1\noutput = 2")
    assert read_toml(file, Price) == Price(1, 2)
    file.write_text("format = 2\nrate = 1")
    with pytest.raises(InputError, match=r"has format 2.*Upgrade Panoptes"):
        read_toml(file, Price)


def test_models_and_coders_in_a_pool_get_its_limits(tmp_path):
    coder = '[coders.j]\nmodel = "sim/j"\npool = "p"\n'
    spec = opened(tmp_path, f'{MODEL}pool = "p"\n{coder}[pools.p]\nconcurrency = 3').spec
    assert spec.models["a"].limits.concurrency == spec.coders["j"].limits.concurrency == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + "max_token = 5", r'models.a.max_token: unknown key. Did you mean "max_tokens"\?'),
        ("Epochs = 5\n" + MODEL + 'api = "Chat"', 'Did you mean "epochs".*\n.*Did you mean "chat"'),
        (MODEL + "epochs = 5", r"models.a.epochs: .* above the first \[table\]"),
        (MODEL + "temperature = 0", r"options = \{ temperature"),
        (MODEL + 'base_url = "x"', "LAB_BASE_URL"),
        (MODEL + 'max_tokens = "5"', 'max_tokens: this must be a whole number, not "5"'),
        (MODEL + "price = { input = 1 }", 'models.a.price: "output" is missing'),
        ("epochs = 0", "epochs: this must be a whole number >= 1"),
        ("budget_usd = nan", "budget_usd: this number is out of range"),
        ('families = "f.toml"', r'Write \["f.toml"\]'),
        ('[models.gpt-4.1]\nmodel = "a/b"', 'needs quotes: "gpt-4.1"'),
        ("[models.a]\nmodel = sim/a", 'line 2: .* Text needs "quotes"'),
        ("[models.a]\nmodel = “sim/a”", "line 2: .* straight quotes"),
        (MODEL + "cache = True", "line 3: .* lower case"),
        ('codebook = "C:\\Users\\me"', "Double each backslash"),
        (f"```toml\n{MODEL}```", "line 1: .* Delete the lines of ```"),
        (MODEL + MODEL, "line 3: .* appears twice"),
        ("a = " + "[" * 5000 + "]" * 5000, "nested more than 64 deep"),
        ("format = 2\nnew_key = 1", "from a newer Panoptes"),
        ('[models.a]\nmodel = "gpt-5"', 'Write "provider/model"'),
        ('[models.a]\nmodel = "OpenAI/gpt-5"', "lower-case"),
        (MODEL + 'pool = "p"', r'no pool "p". Add \[pools.p\]'),
        (MODEL + 'pool = "p"\nlimits = { concurrency = 1 }\n[pools.p]', "has the pool's limits"),
        (MODEL + '[models.b]\nmodel = "sim/a"\napi = "chat"', 'models.b: .* options as "a"'),
        (
            MODEL + "price = { input = 1, output = 1 }\n"
            '[coders.j]\nmodel = "sim/a"\nprice = { input = 2, output = 1 }',
            "coders.j.price: models.a gives sim/a another price",
        ),
    ],
)
def test_a_fault_names_the_file_the_key_and_the_fix(tmp_path, text, message):
    with pytest.raises(InputError, match=f"study.toml.*{message}"):
        opened(tmp_path, text)


@pytest.mark.parametrize(
    "line",
    [
        f'api_key = "{KEY}"',
        f'options = {{ api_key = "{KEY}" }}',
        f'options.extra_headers = {{ X-Token = "Bearer {KEY}" }}',
    ],
)
def test_a_key_in_a_spec_is_refused_and_not_repeated(tmp_path, line):
    with pytest.raises(InputError, match=r"Put it in \.env") as error:
        opened(tmp_path, MODEL + line)
    assert KEY not in str(error.value)


def test_a_folder_that_is_no_study_says_how_to_make_one(tmp_path):
    with pytest.raises(InputError, match=r"no study\.toml here.*panoptes init"):
        open_study(tmp_path)


@pytest.mark.parametrize(
    "env",
    [
        "LAB_API_KEY=k",
        "\ufeffLAB_API_KEY=k\r\n",
        "# Keys\n\n  export LAB_API_KEY = 'k'  # mine\n",
        'LAB_API_KEY="k" \nOPENAI_API_KEY=\n',
    ],
)
def test_a_dotenv_file_as_people_write_it_is_loaded(tmp_path, env):
    found = opened(tmp_path, env=env).job(()).env
    assert found["LAB_API_KEY"] == "k"
    assert "OPENAI_API_KEY" not in found


def test_the_study_wins_and_one_studys_keys_do_not_reach_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("OTHER_API_KEY", "mine")
    before = dict(os.environ)
    opened(tmp_path / "a", env="LAB_API_KEY=a\nLAB_BASE_URL=at-a\nOTHER_API_KEY=a").job(())
    found = opened(tmp_path / "b", env="LAB_BASE_URL=at-b\nOTHER_API_KEY=b").job(()).env
    names = ("LAB_API_KEY", "LAB_BASE_URL", "OTHER_API_KEY")
    assert [found.get(name) for name in names] == [None, "at-b", "b"]
    assert os.environ == before


@pytest.mark.parametrize("line", [KEY, f"LAB_API_KEY: {KEY}", f'LAB_API_KEY="{KEY}', f"A=“{KEY}”"])
def test_a_bad_dotenv_line_is_named_and_not_repeated(tmp_path, line):
    with pytest.raises(InputError, match=r"\.env, line 3") as error:
        opened(tmp_path, env=f"B=1\n\n{line}\n").job(())
    assert KEY not in str(error.value)


def test_a_file_in_place_of_the_folder_is_called_a_file(tmp_path):
    (family := tmp_path / "family.toml").write_text('name = ""\ntemplate = "?"')
    with pytest.raises(InputError, match=r"this is a file\. Name the study's folder"):
        open_study(family)
    with pytest.raises(InputError, match="name: this is empty"):
        read_toml(family, FamilySpec)
