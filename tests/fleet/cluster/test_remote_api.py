"""The tests of `sandbox serve`, unchanged, on the cluster. Those are left out that start a server or look inside it."""

# ruff: noqa: F401

from inspect import getfullargspec

import pytest

from tests.server import test_either_sandbox as either
from tests.server.test_adapters import test_a_models_calls_are_answered_with_and_without_asyncio
from tests.server.test_authentication import test_metrics_count_requests_calls_and_what_waits
from tests.server.test_idempotency import (
    test_a_call_without_a_key_ends_when_its_client_leaves,
    test_a_question_whose_client_is_gone_goes_to_the_inbox,
    test_a_repeat_gets_the_first_response,
    test_the_client_sends_again_when_an_answer_is_lost,
)
from tests.server.test_mcp_endpoint import (
    test_a_call_that_needs_approval_waits_for_an_approver_and_never_gets_a_form,
    test_progress_comes_and_cancelling_stops_the_command,
)
from tests.server.test_openapi import test_real_responses_fit_the_description, test_the_manuals_example_runs
from tests.server.test_roles import (
    test_an_agent_cannot_approve_by_any_route,
    test_an_approver_can_approve_part_of_a_pending_call_or_give_it_a_hidden_file,
    test_each_route_serves_exactly_its_roles,
    test_lists_show_an_agent_only_its_own,
    test_the_record_has_the_tokens_names_whatever_the_client_says,
)
from tests.server.test_sandboxes import (
    test_a_policy_among_the_first_files_only_tightens,
    test_a_sandbox_expires_when_its_creator_said,
    test_a_sandbox_starts_with_its_files_and_is_found_again,
    test_files_in_and_out_obey_the_policy,
    test_only_what_the_operator_offers_can_be_chosen,
    test_removing_ends_calls_and_leaves_only_the_audit_log,
)

pytestmark = pytest.mark.anyio
make = either.make
for name, found in vars(either).items():
    if name.startswith("test_") and "make" in getfullargspec(found).args:
        globals()[name] = found


@pytest.fixture
def mode():
    """MCP's protocol."""
    return "auto"
