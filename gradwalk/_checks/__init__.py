"""The checks, a file for each. docs/architecture.md tells how to add one."""

from gradwalk._checks.asked import Asked
from gradwalk._checks.check import Check
from gradwalk._checks.errors import Errors
from gradwalk._checks.frozen_groups import FrozenGroups
from gradwalk._checks.gradient import Gradient
from gradwalk._checks.idle_terms import IdleTerms
from gradwalk._checks.kept_graphs import KeptGraphs
from gradwalk._checks.non_finite import NonFinite
from gradwalk._checks.outside import Outsiders
from gradwalk._checks.partial_cuts import PartialCuts
from gradwalk._checks.replicas import Replicas
from gradwalk._checks.squashed import SquashedTwice
from gradwalk._checks.stage_edges import StageEdges
from gradwalk._checks.stale_gradients import StaleGradients
from gradwalk._checks.starved_experts import StarvedExperts
from gradwalk._checks.unused_graphs import UnusedGraphs
from gradwalk._checks.update import Update
from gradwalk._checks.verified import Verified

#: They judge in this order. The first gives each weight a verdict, which later ones may overrule.
CHECKS: tuple[type[Check], ...] = (
    Gradient,
    StageEdges,
    Update,
    Replicas,
    NonFinite,
    Errors,
    IdleTerms,
    StaleGradients,
    StarvedExperts,
    KeptGraphs,
    UnusedGraphs,
    FrozenGroups,
    PartialCuts,
    SquashedTwice,
    Verified,
    Asked,
    Outsiders,
)
