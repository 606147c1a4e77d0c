import pytest

from panoptes.core.errors import InputError
from panoptes.study.templates import Template


def render(source, **values):
    return Template(source, "f.toml, template").render(values)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("<{{ x }}>\n", "<a&b>\n"),
        ("{{ row.items }} {{ row['items'] }}", "3 3"),
        ("{% for n in range(2) %}{{ loop.index }}/{{ loop.length }} {% endfor %}", "1/2 2/2 "),
        (
            "{% macro m() %}[{{ caller() }}]{% endmacro %}{% call m() %}{{ x }}{% endcall %}",
            "[a&b]",
        ),
        ("{% set y | upper %}{{ x ~ 1 }}{% endset %}{{ y }}", "A&B1"),
        ("{{ x | list | map('upper') | join('-') }} {{ '-'.join(x) }}", "A-&-B a-&-b"),
        (
            "{{ '{:>4}'.format(x) }}{{ '%03d' % 7 }}{{ x | replace('&', '+') | center(5) }}",
            " a&b007 a+b ",
        ),
        ("{% raw %}{{ y }}{% endraw %}", "{{ y }}"),
    ],
)
def test_ordinary_jinja_works(source, expected):
    assert render(source, x="a&b", row={"items": 3}) == expected


def test_names_are_found_in_every_branch():
    template = Template("{% set a = 1 %}{{ a }}\n{% if b %}{{ dose }}{% endif %}", "f.toml")
    assert template.names == {"b", "dose"}
    with pytest.raises(InputError, match=r'line 2: "dose" is not defined. Did you mean "does"'):
        template.check_names(["b", "does"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a\nb\n{{ x.y }}", "template, line 3: .* no attribute 'y'"),
        ("a\n{{ x }", "line 2: unexpected '}'"),
        ("{% if false %}{{ x | uper }}{% endif %}", 'no filter "uper". Did you mean "upper"'),
        ("{{ x.__class__ }}", 'cannot use "__class__"'),
        ("{% include '.env' %}", "cannot load another file"),
        ("{{ '\\ud800' }}", "half of a character"),
        ("{{ " + "(" * 500 + "1" + ")" * 500 + " }}", "nested too deeply"),
    ],
)
def test_a_fault_is_named_with_its_line(source, message):
    with pytest.raises(InputError, match=message):
        render(source, x="a")


@pytest.mark.parametrize(
    "source",
    [
        "{{ x | random }}",
        "{{ lipsum() }}",
        "{{ x.title }}",
        "{{ x ~ x.upper }}",
        "{{ x | unique }}",
    ],
)
def test_what_would_differ_from_run_to_run_is_refused(source):
    with pytest.raises(InputError):
        render(source, x="ab")


@pytest.mark.parametrize(
    ("source", "size"),
    [
        ("{{ x * 50000 }}", "50.0"),
        ("{{ 'é' * 6000000 }}", "12.0"),
        ("{% for n in range(50000) %}{{ x }}{% endfor %}", "10.0"),
        ("{{ x | center(50000000) }}", "50.0"),
        ("{{ x.ljust(50000000) }}", "50.0"),
        ("{{ x | replace('a', x * 50) }}", "50.0"),
        ("{{ range(50000) | join(x) }}", "50.0"),
        ("{{ '{:50000000}'.format(1) }}", "50.0"),
    ],
)
def test_more_than_ten_megabytes_is_refused_with_its_size(source, size):
    with pytest.raises(InputError, match=f"{size} MB or more, and the limit is 10 MB"):
        render(source, x="a" * 1000)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
        "{{ 9 ** 99999 }}",
    ],
)
def test_a_template_that_would_not_end_is_stopped(source):
    with pytest.raises(InputError, match=r"never ends|too large"):
        render(source)
