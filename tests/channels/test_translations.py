"""Which files a locale picks."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from celerybus import BusError, PermanentError
from celerybus.model.locales import checked_locale


def mail(folder, words, *endings):
    return {f"{folder}hello{ending}": words for ending in endings or (".subject.txt", ".txt")}


@pytest.fixture
def translated(write_templates):
    return write_templates(
        mail("", "Hello", ".subject.txt", ".txt", ".html")
        | mail("locales/de/", "Hallo")
        | mail("locales/de-CH/", "Grüezi")
        | mail("locales/pt_BR/", "Oi")
        | mail("locales/sr-latn/", "Zdravo")
        | mail("locales/zh/", "简体")
        | mail("locales/zh-Hant/", "繁體")
        | mail("locales/zh_HK/", "香港")
        | mail("hr/", "For the personnel department")
    )


@pytest.mark.parametrize(
    ("locales", "words", "used"),
    [
        (["de-CH", "de_CH", "DE-ch", " de_CH.UTF-8\n", "de-CH-1996"], "Grüezi", "de-CH"),
        (["de", "DE", "de-AT", "de_DE@euro"], "Hallo", "de"),
        (["pt-br"], "Oi", "pt-BR"),
        (["sr_RS@latin", "sr-Latn-RS"], "Zdravo", "sr-Latn"),
        (["zh-TW", "zh_MO.UTF-8", "zh-Hant-TW"], "繁體", "zh-Hant"),
        (["zh-HK", "zh-Hant-HK"], "香港", "zh-HK"),
        (["zh-CN", "zh-Hans-HK"], "简体", "zh"),
        ([None, "", "fr-CH", "es-419", "pt", "hr"], "Hello", None),
    ],
)
def test_a_locale_falls_back_to_its_language_and_then_to_the_default(translated, locales, words, used):
    for locale in locales:
        rendered = translated.render("hello", {}, locale)
        assert (rendered.subject, rendered.text, rendered.locale) == (words, words, used)
        assert rendered.html == (None if used else "Hello")
    assert translated.check() == []


@pytest.mark.parametrize("locale", ["..", "de/../..", "/etc", "de\\x", "de\0", "de,en;q=0.8", "German", "dé", 7])
def test_what_is_no_locale_is_refused(translated, locale):
    with pytest.raises(BusError, match="one language tag"):
        translated.render("hello", {}, locale)


@given(st.text("deCH1-_./\\@ \n\u212a", max_size=12))
@example("de_CH.UTF-8")
def test_a_checked_locale_is_one_plain_word_that_checks_as_itself(text):
    try:
        locale = checked_locale(text)
    except BusError:
        return
    assert locale is None or (locale.isascii() and locale.replace("-", "").isalnum())
    assert checked_locale(locale) == locale


@pytest.mark.parametrize(("present", "lack"), [(".subject.txt", "has no body"), (".txt", "has no subject")])
def test_half_a_translation_is_passed_over_and_reported(write_templates, caplog, present, lack):
    templates = write_templates(mail("", "Hello") | mail("locales/fr/", "Bonjour", present))

    rendered = templates.render("hello", {}, "fr")
    assert (rendered.subject, rendered.text) == ("Hello", "Hello")
    [problem] = templates.check()
    assert f"'locales/fr/hello' {lack}" in problem
    assert problem in caplog.text


def test_layouts_and_includes_are_in_the_language_of_the_mail(write_templates):
    body = '{% extends "layout.txt" %}{% block body %}WORDS {{ locale }}{% endblock %}'
    templates = write_templates(
        {
            "layout.txt": '{% block top %}{% endblock %}{% block body %}{% endblock %} {% include "_end.txt" %}',
            "_end.txt": "Bye",
            "locales/de/layout.txt": '{% extends "layout.txt" %}{% block top %}Oben {% endblock %}',
            "locales/de/_end.txt": "Tschüss",
            "locales/fr/_end.txt": "Salut",
        }
        | mail("", body.replace("WORDS", "Hello"))
        | mail("locales/de-CH/", body.replace("WORDS", "Grüezi"))
    )

    texts = [templates.render("hello", {}, locale).text for locale in ("fr", "de_CH", "de")]
    assert texts == ["Hello fr Bye", "Oben Grüezi de-CH Tschüss", "Hello de Bye"]
    assert templates.check() == []


def test_a_translation_that_cannot_be_rendered_fails_and_names_its_file(write_templates):
    templates = write_templates(mail("", "Hello") | mail("locales/de/", "{{ nmae }}"))
    with pytest.raises(PermanentError, match=r"locales/de/hello\.subject\.txt.*nmae"):
        templates.render("hello", {}, "de")


def test_check_finds_a_misnamed_folder_and_a_missing_default(write_templates):
    misnamed, no_default = write_templates(mail("locales/german/", "Hallo")).check()
    assert "No locale leads to the folder 'locales/german/'" in misnamed
    assert "add 'hello.subject.txt'" in no_default
