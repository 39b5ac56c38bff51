"""Which files the page sends, and in which roles: of a new job, a folder and a job run again."""

import io
import zipfile

from playwright.sync_api import expect

from badbatch.client.remote.problem import Problem
from service.harness import BUNDLE
from web.moves import PHONE, button, choose, fits, report, roles, sent

PIECE = 8 << 20


def drop_folder(page, folder, files):
    """Drops it as a file manager does. `files` holds each one's text, by its path in the folder."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    box = page.locator(".drop").bounding_box()
    data = {"items": [], "files": [str(folder)], "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        event = {"type": kind, "x": box["x"] + 9, "y": box["y"] + 9, "data": data}
        devtools.send("Input.dispatchDragEvent", event)
    expect(page.locator(".files")).to_contain_text(folder.name)


def received(site, suffix):
    """The bytes of the latest job's one file with this suffix, as a worker gets them."""
    _, parts = site.received(site.user.get("/v1/jobs").json()["jobs"][0]["id"])
    (content,) = (content for path, content in parts.items() if path.endswith(suffix))
    return content


def test_a_file_gets_only_the_role_that_its_name_states(home, site):
    stated = {"model.pt": "model", "w.safetensors": "state", "crash.pkl": "bundle"}
    stated |= {"net.py": "code", "vocab.txt": "code", "stderr.txt": "log"}
    unknown = ["train.ipynb", "README.md", "README.txt", "requirements.txt", "dump", "other.pt"]
    choose(home, "model.pt")
    assert roles(home) == {"model.pt": "bundle"}
    choose(home, *[*stated][1:], *unknown)
    assert roles(home) == stated | dict.fromkeys(unknown, "none")
    expect(home.get_by_text("It is not used").locator("visible=true")).to_have_count(len(unknown))

    home.get_by_label("What dump is").select_option("bundle")
    del stated["crash.pkl"]
    assert sent(home, site) == stated | {"dump": "bundle"}


def test_a_refusal_names_the_users_file_in_the_forms_words(home):
    choose(home, "bundle.pt")
    choose(home, "train.ipynb", content=b"")
    for role, says in [("code", "code file cannot be called"), ("state", "The weights file")]:
        home.get_by_label("What train.ipynb is").select_option(role)
        button(home, "Shrink").click()
        expect(home.get_by_role("alert")).to_contain_text(f"{says} 'train.ipynb'")


def test_a_failed_job_lists_its_files_and_each_can_go_or_change_its_role(home, site):
    wrong = [("state", "notes.ipynb", b"{}"), ("model", "w.pt", b"w"), ("code", "net.py", b"")]
    job = site.submit(BUNDLE, *wrong)
    site.user.post(f"/v1/jobs/{job}/cancel")
    home.goto(f"{site.url}/#job={job}")
    button(home, "Remove notes.ipynb").click()
    home.get_by_label("What w.pt is").select_option("state")
    choose(home, "model.pt", "other.pt", "net.py")
    expected = {"bundle.pt": "bundle", "w.pt": "state", "model.pt": "model", "net.py": "code"}
    assert sent(home, site, "Run again") == expected


def test_a_failed_job_speaks_of_the_page_and_cannot_lose_its_bundle(home, site, claim):
    remedy = "Give the file that defines it with `--code` (the part `code` over HTTP)."
    claim.end(Problem(code="missing_class", message="Net is unknown.", remedy=remedy))
    expect(home.get_by_role("alert")).to_contain_text("Give the file that defines it as code.")
    button(home, "Remove bundle.pt").click()
    button(home, "Run again").click()
    expect(home.locator("#transfer")).to_contain_text("no bundle yet")
    choose(home, "bundle (1).pt")
    assert sent(home, site, "Run again") == {"bundle (1).pt": "bundle"}


def test_a_job_runs_again_without_an_option(home, site):
    job = site.submit(BUNDLE, model="nets:typo", axis="batch=inputs[0]:9", budget="7")
    site.user.post(f"/v1/jobs/{job}/cancel")
    home.goto(f"{site.url}/#job={job}")
    for value in ("nets:typo", "batch=inputs[0]:9"):
        home.get_by_label(f"now {value}").check()
    sent(home, site, "Run again")
    assert site.user.get("/v1/jobs").json()["jobs"][0]["options"] == {"budget": ["7.0"]}


def test_a_job_that_was_cancelled_with_a_result_runs_again(home, site, claim):
    button(home, "Cancel").click()
    expect(home.locator("h1")).to_contain_text("Stopping")
    claim.end(report(minimal=False))
    assert sent(home, site, "Run again") == {"bundle.pt": "bundle"}


def test_a_project_keeps_its_code_and_the_files_that_it_names(home, site, tmp_path):
    code = {"né t.py": "open('settings.json'), open('secrets.json')", "pkg/a.py": "'conf/a.yaml'"}
    named = {"settings.json": "{}", "conf/a.yaml": "a: 1"}
    others = ["secrets.json", "conf/b.yaml", "data.csv", "best_model.bin", "config.json"]
    others += [".venv/b.py", "env/pyvenv.cfg", "env/bin/c.py", "out/test_reproducer.py"]
    files = code | named | dict.fromkeys([*others, "out/bundle.pt"], "other")
    drop_folder(home, tmp_path / "src", files)
    expect(home.locator(".files summary")).to_have_text(
        "2 Python files, and settings.json, conf/a.yaml"
    )
    expect(home.get_by_label("secrets.json may hold a secret")).not_to_be_checked()
    assert roles(home)["src/best_model.bin"] == "none"

    home.get_by_label("conf/b.yaml").check()
    assert sent(home, site) == {"bundle.pt": "bundle", "src.zip": "code"}
    expected = [*code, *named, "conf/b.yaml"]
    with zipfile.ZipFile(io.BytesIO(received(site, ".zip"))) as archive:
        zipped = {name: archive.read(name).decode() for name in archive.namelist()}
    assert zipped == {f"src/{name}": files[name] for name in expected}


FOLDERS = {
    "run": (
        ["earlier/1/bundle.pt", "first-bad-step.pt", "bundle.pt", "minimal.pt"],
        {"run/bundle.pt": "bundle", "run/first-bad-step.pt": "none"},
    ),
    "rank": (["bundle-rank3.pt", "rank3/test_reproducer.py"], {"rank/bundle-rank3.pt": "bundle"}),
    "shrunk": (["minimal.pt", "test_reproducer.py"], {"shrunk/minimal.pt": "bundle"}),
    "bert": (["config.json", "model.safetensors"], {"bert.zip": "model"}),
    "lora": (["adapter_config.json", "adapter_model.bin"], {"lora.zip": "state"}),
    "shards": ([".metadata", "__0_0.distcp"], {"shards.zip": "state"}),
    "own": (["config.json", "w.safetensors", "a.py"], {"own.zip": "code", "own-model.zip": "none"}),
}


def test_a_chosen_folder_gives_what_it_holds(home, tmp_path):
    for folder, (files, expected) in FOLDERS.items():
        for file in (tmp_path / folder / name for name in files):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text('{"model_type": "bert"}')
        with home.expect_file_chooser() as chooser:
            button(home, "Choose a folder").click()
        chooser.value.set_files(tmp_path / folder)
        expect(home.locator(".files > li")).to_have_count(len(expected))
        assert roles(home) == expected
        for name in expected:
            button(home, f"Remove {name}").click()


def test_a_phone_shows_whole_names(home, site):
    name = "resnet50_imagenet_run42_step18000_rank3_bundle.pt"
    home.set_viewport_size(PHONE)
    is_whole = "all => all.every(x => x.scrollWidth <= x.clientWidth && x.clientWidth > 150)"
    choose(home, name)
    assert home.locator("main .name").evaluate_all(is_whole) and fits(home)
    sent(home, site)
    expect(home.locator(".title .name, #jobs .name")).to_have_text([name, name])
    assert home.locator(".layout .name").evaluate_all(is_whole) and fits(home)


def test_a_large_file_outlasts_a_cut_and_is_sent_only_once(home, site, tmp_path):
    content = b"a" * PIECE + b"b" * PIECE + b"the rest"
    (tmp_path / "bundle.pt").write_bytes(content)
    pieces = []

    def cut_the_second(route):
        pieces.append(route.request.url)
        route.abort() if len(pieces) == 2 else route.continue_()

    home.route(lambda url: "/v1/pieces/" in url and not url.endswith("missing"), cut_the_second)
    for _ in range(2):
        home.get_by_role("link", name="New job").click()
        home.locator("input[type=file]").set_input_files(tmp_path / "bundle.pt")
        assert sent(home, site) == {"bundle.pt": "bundle"}
        expect(home.get_by_text("Waiting for a worker")).to_be_visible()
    assert [pieces.index(url) for url in pieces] == [0, 1, 1, 3]
    assert received(site, ".pt") == content


def test_pieces_that_go_before_the_form_arrives_are_sent_again(home, site, tmp_path):
    (tmp_path / "bundle.pt").write_bytes(content := b"c" * PIECE + b"the rest")
    earlier, calls = site.submit(("bundle", "earlier.pt", content)), []

    def note(answer):
        if answer.request.method == "PUT" or answer.url.endswith("/v1/jobs"):
            calls.append((answer.request.method, answer.status))

    def delete_the_job_that_has_them(route):
        site.user.delete(f"/v1/jobs/{earlier}")
        route.continue_()

    home.on("response", note)
    home.route("**/v1/jobs", delete_the_job_that_has_them)
    home.locator("input[type=file]").set_input_files(tmp_path / "bundle.pt")
    button(home, "Shrink").click()
    expect(home.locator(".title .name, [role=alert]:visible")).to_have_text("bundle.pt")
    assert calls == [("POST", 409), ("PUT", 204), ("PUT", 204), ("POST", 202)]
    assert received(site, ".pt") == content
