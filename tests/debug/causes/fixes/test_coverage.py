"""No fix text is added without a test that follows it."""

import ast
import re

from tests.debug.causes.fixes import test_cuts, test_loops, test_unknown
from tests.support import ROOT

#: How a reason or a note begins. Any other sentence in rules/ counts as advice.
NO_ADVICE = re.compile(
    r"(An?|The|This|That|It|Its|Every|Each|No|None|One|Part|These|Integer|On|At|In|Autograd|FSDP|"
    r"Grad|They|Their|Found|With|Dropping|Never|Read only|Not counted)\b"
)

#: Words of a fix, and the test that follows it, where that needs ranks, a GPU or its own set-up.
FOLLOWED_ELSEWHERE = {
    "torch.distributed.nn.functional": "each_collectives_fix_works",
    "Do the exchange in a custom": "each_collectives_fix_works",
    "To differentiate it twice": "test_a_cudnn_lstm_that_cannot_be_differentiated",
    "Call .train() on the RNN": "test_cudnns_node_in_eval_mode",
    "Pass the wrapped model itself": "fsdp1_in_each_layout",
    "If it is a state that is carried over": "test_a_state_that_is_first_carried_late",
    "If it should learn, move {} into": "test_each_mistake_gets_its_own_fix",
    "If that value comes back into the loss": "test_a_number_that_is_not_followed",
    "without .item() or float()": "test_a_constant_term_is_computed_from_the_model_instead",
    "Compute it from the model's output": "test_a_constant_term_is_computed_from_the_model_instead",
    "Give the loss the values from before": "test_the_fix_gives_a_confident_mistake_a_gradient",
    "Run this loop under": "test_the_fixes_for_graphs_that_no_pass_uses",
    "compute it at every call": "test_a_cache_that_keeps_a_graph",
    "Pass retain_graph=True{}, which frees": "test_a_fix_that_is_followed_to_the_letter",
    "If its other callers need the cut": "test_a_fix_that_is_followed_to_the_letter",
    "Give the loss the result of": "test_the_fix_gives_a_confident_mistake_a_gradient",
    "Trace every step, with": "test_a_cut_in_the_very_last_steps_is_no_all_clear",
    "Go on calling optimizer.step()": "test_an_optimizer_that_stops_stepping",
    "Stop the schedule at zero": "test_a_rate_that_turns_negative",
    "If it is meant as a constant, as fixed": "test_each_mistake_gets_its_own_fix",
    "Add the parts up first": "test_a_partial_gradient_of_a_norm_that_is_never_reduced",
    "Call the FSDP wrapper's own": "test_fsdp1_clipped_by_the_norm_of_a_shard",
    "Declare as Shard": "test_copies_of_a_replicated_dtensor_that_drift_apart",
    "all-reduce its square": "test_pipeline_stages_clipped_by_their_own_norms",
    "Cast it anew in each": "test_a_cast_that_is_made_once",
    "Keep the loss a tensor": "test_a_loss_that_is_a_sum_over_no_terms",
    "Compute with the tensor itself, if it should": (
        "test_a_parameter_that_is_only_read_for_a_number"
    ),
    "Tie them again": "test_a_tie_that_is_lost",
    "Check that op's other factor": "test_a_factor_that_turns_to_zero_for_good",
}
#: Words of a fix, and the whole program whose --fixed form follows it.
FOLLOWED_IN_PROGRAMS = {
    "Call the DDP wrapper itself": "forward_goes_around_ddp",
    "Run the last micro-batch": "ddp_last_micro_batch_under_no_sync",
    "alike on every rank": "replicated_norm_clipped_on_one_rank",
    "Turn gradient sync on": "fsdp2_gradient_sync_never_turned_on",
    "once for each step, before its first": "zero_grad_is_missing",
    "Check the router's scores": "stacked_experts_starved",
    "and wrap it last": "parameter_cast_after_wrapping",
    "Cast the target to": "box_targets_arrive_as_float64",
    "one gradient for each": "compressed_linear_returns_flat_gradient",
    "use_reentrant=False to each checkpoint": "reentrant_checkpoint_with_find_unused",
    "in the place of inference_mode, or": "table_cached_during_sanity_validation",
    "To update a weight, write under": "zero_image_term_added_onto_leaf_embeddings",
    "depend on its arguments alone": "key_cache_grows_during_recompute",
    "Derive that gradient again": "custom_backward_drops_a_term",
    "keep the Parameter itself as an attribute": "length_scale_exponentiated_in_constructor",
    "Load the weights into the model that": "best_model_restored_as_a_new_object",
    "Multiply what backward returns": "ready_made_gradient_ignores_the_loss_weight",
    "before training goes on, as in": "node_features_cached_in_evaluation",
    "Put autocast around each forward": "autocast_around_the_whole_loop",
    "Leave them trainable when DDP": "backbone_thawed_after_ddp_was_built",
    "Call scaler.unscale_": "gradients_clipped_before_unscaling",
    "Lower the learning rate, and clip": "recurrent_gradient_explodes",
    "Call .train() on it once": "training_goes_on_in_eval_mode",
    "Call optimizer.step() after": "schedule_stepped_instead_of_optimizer",
    "Make the schedule as long as": "epoch_schedule_stepped_at_every_batch",
    "Do so for all that is carried over": "memory_state_carried_with_retain_graph",
}
#: These name no edit, or answer a node that the tested releases of torch do not make.
NOT_FOLLOWED = ("Look for in-place changes after the trace", "torch.backends.mkldnn.flags")


def advice():
    for path in sorted((ROOT / "gradwalk/_debug/causes/rules").glob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        skipped = {id(n.value) for n in nodes if isinstance(n, ast.Expr)}  # docstrings
        skipped |= {id(part) for n in nodes if isinstance(n, ast.JoinedStr) for part in n.values}
        for node in nodes:
            if isinstance(node, ast.Constant | ast.JoinedStr) and id(node) not in skipped:
                parts = node.values if isinstance(node, ast.JoinedStr) else [node]
                text = "".join(str(p.value) if isinstance(p, ast.Constant) else "{}" for p in parts)
                if re.match(r" ?[A-Z][a-z]* ", text) and not NO_ADVICE.match(text.strip()):
                    yield text


def test_every_fix_is_followed_by_some_test():
    said = [case.says for tests in (test_cuts, test_loops, test_unknown) for case in tests.fix]
    texts = list(advice())
    assert len(texts) > 100
    said += [*FOLLOWED_ELSEWHERE, *FOLLOWED_IN_PROGRAMS, *NOT_FOLLOWED]

    def is_followed(text):
        return any(words in text or words.startswith(text.partition("{}")[0]) for words in said)

    assert [text for text in texts if not is_followed(text)] == []


def test_the_other_tests_exist():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    assert [name for name in FOLLOWED_ELSEWHERE.values() if f"def {name}(" not in sources] == []
    programs = {path.stem for path in (ROOT / "tests").glob("**/cases/**/*.py")}
    assert programs >= set(FOLLOWED_IN_PROGRAMS.values())
