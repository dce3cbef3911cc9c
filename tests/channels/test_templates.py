import io
import subprocess
import sys
import traceback

import pytest
from pydantic import BaseModel, SecretStr

from celerybus.channels import ConsoleChannel, Templates
from celerybus.model.outcomes import PermanentError
from tests.channels.samples import notification


class Login(BaseModel):
    token: SecretStr


def test_only_html_is_escaped_and_a_subject_is_one_line(templates):
    rendered = templates.render("hello", {"name": "<b>\n{{ 1 }}"})
    assert rendered.subject == "Hello <b> {{ 1 }}"
    assert rendered.text == "Dear <b>\n{{ 1 }}\n"
    assert rendered.html == "<p>&lt;b&gt;\n{{ 1 }}</p>\n"


def test_nested_secrets_are_whole_and_a_key_wins_over_a_method(write_templates):
    templates = write_templates({"a/b.subject.txt": "{{ login.token }}", "a/b.txt": "{{ order.items[0] | upper }}"})
    rendered = templates.render("a/b", {"login": Login(token="t"), "order": {"items": (SecretStr("s"),)}})
    assert (rendered.subject, rendered.text, rendered.html) == ("t", "S", None)


@pytest.mark.parametrize(
    ("files", "name", "cause"),
    [
        ({}, "hello", "hello.subject.txt.*'name' is undefined"),
        ({}, "helo", "no template 'helo'.*Did you mean 'hello'"),
        ({}, "a\0b", "no template"),
        ({"x.txt": ""}, "x", "no subject"),
        ({"x.subject.txt": ""}, "x", "no body"),
        ({"x.subject.txt": "", "x.txt": "{% if %}"}, "x", "x.txt, line 1"),
        ({"x.subject.txt": "", "x.txt": "", "x.html": "{% extends 'gone.html' %}"}, "x", "gone.html"),
    ],
)
def test_what_cannot_be_rendered_fails_for_good_and_is_named(templates, write_templates, files, name, cause):
    with pytest.raises(PermanentError, match=cause):
        write_templates(files).render(name, {})


def test_a_name_cannot_leave_the_folder(templates, write_templates, tmp_path):
    write_templates({"../outside.subject.txt": "s", "../outside.txt": "t"})
    for name in ("../outside", str(tmp_path / "outside"), "hello/../../outside"):
        with pytest.raises(PermanentError, match="no template"):
            templates.render(name, {})


def test_a_secret_appears_in_no_error(write_templates):
    templates = write_templates({"x.subject.txt": "{{ plans[token] }}", "x.txt": ""})
    data = {"plans": {}, "token": SecretStr("hunter\n2")}
    with pytest.raises(PermanentError, match="has no attribute") as caught:
        templates.render("x", data)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))


def test_check_finds_broken_templates_and_leaves_layouts_alone(templates, write_templates, tmp_path):
    write_templates({"base.html": "", "_spare.html": "", "hello.html": "{% extends 'base.html' %}"})
    assert templates.check() == []
    write_templates({"a.txt": "{{ x | nope }}", "b.subject.txt": "", "hello.txt": "{% include 'footer.txt' %}"})
    expected = ["'a.txt' does not compile", "uses 'footer.txt'", "'a' has no subject", "'b' has no body"]
    for words, problem in zip(expected, ConsoleChannel(templates).check(), strict=True):
        assert words in problem
    assert "does not exist" in Templates(tmp_path / "nowhere").check()[0]


def test_the_console_masks_secrets_and_keeps_data_inside_its_margin(templates, capsys):
    ConsoleChannel()(notification(data={"links": [{"token": SecretStr("hunter2")}]}))
    assert capsys.readouterr().out == (
        "email 'hello' to 'ann@example.com' (n_1)\n  | links: [{'token': '**********'}]\n"
    )
    stream = io.StringIO()
    console = ConsoleChannel(templates.folder, stream=stream)
    console(notification(data={"name": SecretStr("hunter2")}))
    console(notification(data={"name": "\x1b[2J\nERROR"}))
    assert "  | Dear **********\n" in stream.getvalue()
    assert "  | Dear \\x1b[2J\n  | ERROR\n" in stream.getvalue()


def test_a_library_is_imported_only_with_the_channel_that_needs_it():
    script = """
import sys
from celerybus import channels
channels.ConsoleChannel()
assert not {"httpx", "jinja2"} & set(sys.modules)
channels.SmtpChannel
assert "httpx" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
