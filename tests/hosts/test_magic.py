"""`%%gradwalk`, in one real kernel that all these tests share."""

import dataclasses
import html
import json
import os
import sys

import pytest

from gradwalk import Report
from tests.support import ROOT

pytestmark = pytest.mark.xdist_group("kernel")

MODEL = """
import gc, weakref, torch
from torch import nn

class Net(nn.Module):
    def __init__(self, cut=False):
        super().__init__()
        self.body, self.head, self.cut = nn.Linear(2, 2), nn.Linear(2, 1), cut

    def forward(self, x):
        h = self.body(x)
        return self.head(h.detach() if self.cut else h).sum()

def made(cut=False):
    model = Net(cut)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)

x = torch.ones(2)
earlier, earlier_optimizer = made(cut=True)
"""

LOOP = """
for _ in range(5):
    optimizer.zero_grad()
    model(x).backward()
    optimizer.step()
"""


@dataclasses.dataclass
class Ran:
    reply: dict
    messages: list

    def of(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    @property
    def ok(self):
        return self.reply["status"] == "ok"

    @property
    def text(self):
        [shown] = self.of("display_data")
        return shown["data"]["text/plain"]

    @property
    def value(self):
        [result] = self.of("execute_result")
        return result["data"]["text/plain"]

    @property
    def printed(self):
        return "".join(stream["text"] for stream in self.of("stream"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kernel")


@pytest.fixture(scope="module")
def cell(folder):
    """Runs a cell. The kernel is this interpreter's, whatever others the machine has."""
    pytest.importorskip("ipykernel")
    jupyter = pytest.importorskip("jupyter_client")
    spec = folder / "kernels" / "own" / "kernel.json"
    spec.parent.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": command, "display_name": "own", "language": "python"}))
    specs = jupyter.kernelspec.KernelSpecManager(kernel_dirs=[str(folder / "kernels")])
    manager = jupyter.KernelManager(kernel_name="own", kernel_spec_manager=specs)
    # Under pytest, ipykernel would otherwise behave as in its own tests.
    env = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    env |= {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(folder / "ipython")}
    manager.start_kernel(cwd=folder, env=env)
    client = manager.client()

    def run(code):
        messages = []
        reply = client.execute_interactive(
            code, output_hook=messages.append, stop_on_error=False, timeout=300
        )
        return Ran(reply["content"], messages)

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        run.loaded = run("%load_ext gradwalk\nimport sys\n'torch' in sys.modules")
        run.defined = run(MODEL)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_loading_imports_no_torch(cell):
    assert cell.loaded.value == "False" and cell.defined.ok


def test_a_model_of_an_earlier_cell_is_audited_again_and_again(cell):
    cell("model, optimizer = made(cut=True)")
    place = f"detached   Cell In[{cell.defined.reply['execution_count']}]:11 in "
    for _ in range(2):
        ran = cell("%%gradwalk" + LOOP)
        assert ran.ok and ran.text.startswith("2 of 4 parameters get no gradient")
        assert place in ran.text and "11 | return self.head(h.detach() if" in ran.text
        assert "Watched 5 optimizer steps" in ran.text and "earlier" not in ran.text
    page = html.unescape(ran.of("display_data")[0]["data"]["text/html"])
    assert page.startswith("<iframe") and "return self.head(h.detach() if" in page
    cell("model.cut = False")
    assert cell("%%gradwalk" + LOOP).text.startswith("All 4 parameters get a gradient")


def test_a_line_of_the_cell_itself_has_the_number_that_the_editor_shows(cell):
    code = (
        "%%gradwalk\n\n%env UNUSED=1\nnet = Net()\nnet.head(net.body(x).detach()).sum().backward()"
    )
    ran = cell(code)
    assert f"Cell In[{ran.reply['execution_count']}]:5\n     5 | net.head(" in ran.text


def test_it_runs_in_the_users_namespace_and_shows_the_last_value(cell):
    ran = cell("%%gradwalk\nprint('said')\nanswer = len(x) * 21\nanswer")
    assert (ran.printed, ran.value, cell("answer").value) == ("said\n", "42", "42")
    assert ran.text.startswith("Nothing was audited")
    assert not cell("%%gradwalk\nanswer;").of("execute_result")


def test_models_go_by_their_variables_and_not_by_ipythons(cell):
    cell("first, second = Net(), Net(cut=True)\nsecond")
    ran = cell("%%gradwalk\n(first(x) + second(x)).backward()")
    assert "cut off  second.body.weight, second.body.bias" in ran.text


def test_an_optimizer_that_an_earlier_cell_made_for_an_earlier_model_is_found_out(cell):
    cell("model, optimizer = made()")
    cell("model = Net()")
    assert "not-in-optimizer" in cell("%%gradwalk" + LOOP).text


def test_a_forward_pass_in_an_earlier_cell_gets_no_wrong_cause(cell):
    cell("net = Net(cut=True)\nloss = net(x)")
    text = cell("%%gradwalk\nloss.backward()").text
    assert text.startswith("2 of 4 parameters get no gradient") and "\nundetermined" in text


def test_a_cell_that_raises_is_explained_and_still_fails(cell):
    ran = cell("%%gradwalk\nnet = Net()\nh = net.body(x).exp()\nh += 1\nh.sum().backward()")
    [error] = ran.of("error")
    assert ran.reply["ename"] == "RuntimeError" and "inplace operation" in error["evalue"]
    assert "modified-in-place" in ran.text and "4 | h += 1" in ran.text
    assert "_hosts" not in "".join(error["traceback"])


@pytest.mark.parametrize(
    ("last", "said"),
    [("raise KeyError", "no diagnosis for this error"), ("raise KeyboardInterrupt", "interrupted")],
)
def test_another_error_is_no_all_clear(cell, last, said):
    ran = cell(f"%%gradwalk\nmodel, optimizer = made(){LOOP}{last}")
    assert ran.reply["ename"] in last and said in ran.text and "All " not in ran.text


@pytest.mark.parametrize(
    ("code", "error"), [("1 / 0", "ZeroDivisionError"), ("1 +", "SyntaxError")]
)
def test_of_an_error_before_training_the_traceback_says_all(cell, code, error):
    ran = cell(f"%%gradwalk\n{code}")
    assert ran.reply["ename"] == error and not ran.of("display_data")


def test_flags(cell, folder):
    cell("model, optimizer = made(cut=True)")
    flags = "--steps all --ignore '*.bias' --json r.json --html 'a page.html'  # a comment"
    ran = cell(f"%%gradwalk {flags}{LOOP}")
    assert ran.text.startswith("1 of 4 parameters") and "Watched 5 optimizer steps" in ran.text
    assert str(Report.from_json((folder / "r.json").read_text())) == ran.text
    assert "1 of 4 parameters" in (folder / "a page.html").read_text(encoding="utf-8")


def test_strict_fails_the_cell_on_findings_and_on_an_incomplete_report(cell):
    ran = cell(f"%%gradwalk --strict\nmodel, optimizer = made(cut=True){LOOP}")
    assert not ran.ok and "2 of 4 parameters" in ran.reply["evalue"] and "detached" in ran.text
    assert not cell("%%gradwalk --strict\npass").ok
    assert cell(f"%%gradwalk --strict\nmodel.cut = False{LOOP}").ok


def test_a_warning_fails_the_cell_only_if_asked(cell):
    code = "\nmodel, optimizer = made()\nkept = []" + LOOP + "    kept.append(model(x))"
    ran = cell("%%gradwalk --steps 4" + code)
    assert ran.ok and "kept-graph" in ran.text and "| kept.append(model(x))" in ran.text
    assert not cell("%%gradwalk --steps 4 --fail-on-warnings" + code).ok


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--steps 0", "--steps: '0' is neither"),
        ("--step 1", "unrecognized arguments: --step"),
        ("--json no/such/r.json", "cannot write no/such/r.json"),
        ("--ignore 'open", "No closing quotation"),
    ],
)
def test_with_a_bad_flag_the_cell_is_not_run(cell, flags, said):
    ran = cell(f"%%gradwalk {flags}\nprint('it ran')")
    assert not ran.ok and said in ran.printed and "it ran" not in ran.printed


def test_a_long_cell_shows_its_findings_before_it_ends(cell):
    cell("from gradwalk._hosts.ipython import cell as cw\nwait = cw._SECONDS_BEFORE_PREVIEW")
    cell("cw._SECONDS_BEFORE_PREVIEW = 0\nmodel, optimizer = made(cut=True)")
    ran = cell(f"%%gradwalk{LOOP}display('over')")
    cell("cw._SECONDS_BEFORE_PREVIEW = wait")
    preview, over, final = (shown["data"]["text/plain"] for shown in ran.of("display_data"))
    assert preview.partition("note")[0] == final.partition("note")[0]
    assert "detached" in final and over == "'over'"
    assert [update["data"] for update in ran.of("update_display_data")] == [{"text/plain": ""}]


def test_it_keeps_nothing_alive_and_leaves_no_patch(cell):
    state = "[torch.autograd._engine_run_backward, torch._C._swap_tensor_impl, nn.Module.__call__]"
    cell("0 / 0")  # IPython holds the last traceback, which may be of a watched cell
    cell(f"gc.collect()\nbefore = {state}")
    ran = cell(
        "%%gradwalk --steps all\nmodel, optimizer = made(cut=True)"
        + LOOP
        + "saved = torch.ones(2)\nloss = model.head(saved)\nloss.backward(retain_graph=True)\n"
        + "refs = [weakref.ref(each) for each in (model, optimizer, saved, loss)]"
    )
    assert "detached" in ran.text
    cell("del model, optimizer, saved, loss\ngc.collect();")
    assert cell("[ref() for ref in refs]").value == "[None, None, None, None]"
    assert cell(f"{state} == before, hasattr(before[0], '__wrapped__')").value == "(True, False)"
