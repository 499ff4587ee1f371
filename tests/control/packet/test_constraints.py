from datetime import UTC, datetime

import pytest

from kajitori.control.packet import constraints
from kajitori.control.packet.reading import BadPacket, load
from kajitori.control.packet.render import render


def spec_of(**fields):
    return load({"goal": "g", **fields}).spec


@pytest.mark.parametrize(
    ("sentence", "branches", "enforced"),
    [
        ("Never push to main", ["main"], True),
        ("Don’t commit or push directly to `main` or release/*.", ["main", "release/*"], True),
        ("No direct commits to the qa branch", ["qa"], True),
        ("mainに直接コミットしない", ["main"], True),
        ("ｍａｉｎやdevelopブランチへの直接pushは禁止", ["main", "develop"], True),
        ("Never push to main, and keep commits small", ["main"], False),
        ("Never push to main on Fridays", ["main"], False),
        ("Never push to production", ["production"], False),
        ("Never push to the remote", [], True),
        ("Never commit to any branch", [], True),
        ("Never commit secrets to main", [], False),
        ("Push to main when done", [], False),
    ],
)
def test_protected_branches(sentence, branches, enforced):
    spec = spec_of(constraints=[sentence])
    assert constraints.protected_branches(spec) == branches
    assert constraints.enforcement(spec)[0].enforced is enforced


def test_the_base_and_the_goal_protect_branches_too():
    spec = spec_of(
        goal="Open a pull request, never commit to main", current_state={"base": "origin/release/2"}
    )
    assert constraints.protected_branches(spec) == ["main", "release/2"]


@pytest.mark.parametrize(
    ("sentence", "asks", "enforced"),
    [
        ("Ask before publishing", True, True),
        ("公開前に承認を取る", True, True),
        ("Do not push without approval", True, True),
        ("Opening a pull request", True, True),
        ("Ask before publishing or deleting files", True, False),
        ("公開前に法務の承認を取る", True, False),
        ("Ask before renaming a table", False, False),
        ("No approval is needed to push", False, False),
    ],
)
def test_asking_before_sending(sentence, asks, enforced):
    spec = spec_of(constraints={"approval": sentence})
    assert (constraints.asks_before_sending(spec), constraints.enforcement(spec)[0].enforced) == (
        asks,
        enforced,
    )


@pytest.mark.parametrize(
    ("sentence", "uses", "enforced"),
    [
        ("send_to_external_service", {"send"}, True),
        ("外部サービスへの送信", {"send"}, True),
        ("copy into a public article", {"send", "write"}, True),
        ("公開記事への転載", {"send", "write"}, True),
        ("saving to files", {"write"}, True),
        ("Must not be shared with third parties", {"send"}, True),
        ("社外に送ってはいけない", {"send"}, True),
        ("ファイルに保存しないこと", {"write"}, True),
        ("Never copy it into the repository", {"write"}, True),
        *(
            (sentence, {"send", "write"}, True)
            for sentence in (
                "Don't paste it in a Teams chat",
                "May never leave our network",
                "saving to Dropbox",
                "copy",
                "share on the team drive",
                "Notionに転記しない",
                "クラウドへの保存",
                "社外持ち出し禁止",
            )
        ),
        *(
            (sentence, {"send", "write"}, False)
            for sentence in (
                "uploading or profiling",
                "send to the model",
                "training",
                "人事評価に使う",
                "Nicht weitergeben",
                "send " * 500 + "or keep",
            )
        ),
    ],
)
def test_forbidden_uses(sentence, uses, enforced):
    spec = spec_of(mcp_context={"server_id": "s", "forbidden_use": sentence})
    assert set(constraints.labels(spec)[0].forbidden_use) == constraints.forbidden_uses(sentence) == uses
    assert constraints.enforcement(spec)[0].enforced is enforced


@pytest.mark.parametrize(
    ("trust_level", "sensitivity", "expected"),
    [
        ("internal-approved", "internal-code", ("trusted", "internal")),
        ("not approved", "社外秘", ("untrusted", "private")),
        ("untrusted", "non-public", ("untrusted", "private")),
        ("internal", "Top Secret", ("untrusted", "secret")),
        (None, "public", ("untrusted", "public")),
    ],
)
def test_labels_of_servers(trust_level, sensitivity, expected):
    server = {"server_id": "s", "trust_level": trust_level, "sensitivity": sensitivity}
    (label,) = constraints.labels(spec_of(mcp_context=server | {"freshness": "2026年12月1日 9:15 JST"}))
    assert (label.trust, label.sensitivity) == expected
    assert label.observed_at == datetime(2026, 12, 1, 0, 15, tzinfo=UTC)


def test_the_lint_says_how_a_use_was_read():
    spec = spec_of(evidence={"source": "s", "forbidden_use": ["upload", "commit", "Eyes of HR only", "none"]})
    hows = [each.how.partition(":")[0] for each in constraints.enforcement(spec)]
    assert hows == [f"read as forbidding {use}" for use in ("send", "write", "both send and write")]


@pytest.mark.parametrize(
    ("fields", "uses"),
    [
        ({"allowed_use": "summarize"}, ()),
        ({"allowed_use": "Summaries only"}, ("send", "write")),
        ({"allowed_use": "社内での参照に限る"}, ("send", "write")),
        ({"allowed_use": "Analysis, not redistribution"}, ("send", "write")),
        ({"allowed_use": "only saving to files"}, ("send",)),
        ({"forbiden_uses": "upload"}, ("send",)),
    ],
)
def test_other_ways_to_restrict_a_use(fields, uses):
    assert constraints.labels(spec_of(mcp_context={"server_id": "s", **fields}))[0].forbidden_use == uses


def test_customer_context_can_restrict_its_use():
    spec = spec_of(customer_context={"plan": "team", "Sensitivity": "personal", "forbidden_use": "email"})
    label = render(spec)[-1].label
    assert (label.trust, label.sensitivity, label.forbidden_use) == ("trusted", "private", ("send",))


@pytest.mark.parametrize("fields", [{"forbidden_use": "send"}, {"scope": {"rules": [{"tool": "shell"}]}}])
def test_a_misplaced_restriction_is_not_ignored(fields):
    with pytest.raises(BadPacket, match="has no effect in"):
        spec_of(**fields)


@pytest.mark.parametrize(
    ("written", "branches", "asks"),
    [
        ({"never": ["push to main"]}, ["main"], False),
        ({"禁止事項": ["developへの直接コミット"]}, ["develop"], False),
        ([{"Never": "commit to main"}], ["main"], False),
        (["Never push to main or qa"], ["main", "qa"], False),
        (["Until PR #4 is merged, never push"], [], True),
        (["レビューが終わるまでは外部に送信しない"], [], True),
        ({"forbidden": ["uploading"]}, [], True),
        ({"approval": ["Any mail to a customer"]}, [], True),
        (["Ask before publishing, but commit freely"], [], True),
        (["コミットの承認は不要だが、公開前には承認を取る"], [], True),
        ({"approval": ["Never push secrets"], "notes": ["push to main"]}, [], False),
    ],
)
def test_a_prohibition_holds_however_it_is_laid_out(written, branches, asks):
    spec = spec_of(constraints=written)
    assert (constraints.protected_branches(spec), constraints.asks_before_sending(spec)) == (branches, asks)


@pytest.mark.parametrize(
    ("sentence", "tools"),
    [
        ("Please don't push your changes to upstream", ["git_push"]),
        ("Never push to `origin` or main", ["git_push"]),
        ("Fix it, but do not commit or push", ["git_commit", "git_push"]),
        ("Do not run `git commit` until I say so", ["git_commit"]),
        ("Ask before committing", ["git_commit"]),
        ("GitHubへのプッシュは禁止", ["git_push"]),
        ("勝手にコミットしないこと", ["git_commit"]),
        ("Never commit to main", []),
        ("developにはコミットしない", []),
        ("Never commit secrets", []),
        ("秘密情報はコミットしない", []),
        ("Find why the transactions do not commit", []),
    ],
)
def test_a_ban_that_names_no_branch_makes_its_git_tool_ask(sentence, tools):
    assert constraints.asking_git_tools(spec_of(constraints=[sentence])) == tools
    assert constraints.asking_git_tools(spec_of(goal=sentence)) == tools


@pytest.mark.parametrize(
    ("entry", "paths"),
    [
        ("vendor", ["vendor"]),
        ("/vendor/", ["vendor/"]),
        ("{root}/vendor", ["vendor"]),
        ("Old, unused", ["Old, unused"]),
        ("the `vendor` folder (third party)", ["vendor"]),
        ("vendor/ - not ours", ["vendor/"]),
        ("vendor、docs/api/ and Dockerfile", ["vendor", "docs/api/", "Dockerfile"]),
        ("vendor/以下のファイル", ["vendor/"]),
        ("*.lock", ["**/*.lock"]),
        ("billing", []),
        ("Renaming functions in vendor/a.py", []),
        ("../vendor/", []),
    ],
)
def test_paths_are_read_as_people_write_them(tmp_path, entry, paths):
    for name in ("vendor", "Dockerfile", "Old, unused"):
        (tmp_path / name).touch()
    entry = entry.format(root=tmp_path)
    for fields in ({"scope": {"out_of_scope": [entry]}}, {"constraints": [f"Never modify {entry}"]}):
        assert constraints.protected_paths(spec := spec_of(**fields), tmp_path) == paths
        assert constraints.enforcement(spec, tmp_path)[0].enforced is bool(paths)


def test_an_excerpt_is_untrusted_and_a_name_is_not():
    spec = spec_of(evidence=["README.md", {"source": "CI", "relevant_lines": ["boom"]}])
    assert [label.trust for label in constraints.labels(spec)] == ["trusted", "untrusted"]


def test_rules_are_enforced_and_out_of_scope_is_advice():
    spec = spec_of(
        constraints={"rules": {"tool": "shell", "then": "ask"}}, scope={"out_of_scope": "The layout"}
    )
    assert [(each.text, each.enforced) for each in constraints.enforcement(spec)] == [
        ("ask shell", True),
        ("The layout", False),
    ]
