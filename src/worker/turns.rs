//! Stores a response's items before its job succeeds, so that the next turn can rely on them at once.

use serde_json::value::RawValue;

use super::Worker;
use super::job_handle::{JobHandle, TimeBudget};
use crate::job::{Attempt, Job, JobOutput, Status, Warning};
use crate::protocol::responses::items;
use crate::storage::{StoreError, Turn};

/// Sets `output.turn` for `job`, which is a stored response. `attempt` is the successful call.
pub(super) async fn store_turn(
    worker: &Worker,
    (job, budget): (&Job, TimeBudget),
    request: &RawValue,
    attempt: &Attempt,
    output: &mut JobOutput,
) -> Result<(), StoreError> {
    let (repository, deadline) = (&worker.repository, budget.invocation_deadline);

    let output_items = items::list_output_items(&output.result);
    let item_ids: Vec<_> = output_items.iter().filter_map(|item| items::get_item_id(item)).collect();
    let build_turn = || Turn {
        job: job.id,
        attempt_number: attempt.number,
        route: attempt.deployment.clone(),
        is_portable: output.warnings.contains(&Warning::PortableInput),
        is_erased: false,
        replaces_parent_output: false,
        input: items::list_input_items(request).into_iter().map(|item| item.into_owned()).collect(),
        output: output_items.iter().map(|&item| item.to_owned()).collect(),
    };
    let turn_ref = repository.retry_until(deadline, || repository.store_turn(job, build_turn())).await?;
    repository.retry_until(deadline, || repository.index_items(job, &turn_ref, &item_ids)).await?;
    output.turn = Some(turn_ref);
    Ok(())
}

/// Erases a turn that was stored while its job was being canceled or deleted.
pub(super) async fn discard_unused_turn(
    handle: &JobHandle<'_>,
    output: &JobOutput,
) -> Result<(), StoreError> {
    let job = handle.get_job();
    if output.turn.is_some() && (job.erased || matches!(job.status, Status::Canceled | Status::Failed)) {
        handle.retry_storage(|| handle.repository.erase_turns(job)).await?;
    }
    Ok(())
}
