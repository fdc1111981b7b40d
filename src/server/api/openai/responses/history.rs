//! Expands `previous_response_id` and item references from storage when a request is submitted.

use std::collections::HashMap;

use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use crate::job::{Code, JobId, ResponseContext, Status, Submission, TurnRef};
use crate::protocol::raw_json::Fields;
use crate::protocol::responses::{items, output};
use crate::protocol::{ApiKind, ParsedRequest};
use crate::runtime::to_millis;
use crate::server::api::{Api, ApiError};
use crate::storage::{History, ReadError, ReadPermit, StoreError};

/// Each reference costs a storage call.
const MAX_REFERENCES: usize = 10_000;
/// Bounds the record's size. The API defines fewer than ten values.
const MAX_INCLUDE_BYTES: usize = 2048;

impl Api {
    /// Completes the submission of job `id`, and returns the request to store with its memory reservation.
    pub(in crate::server::api) async fn prepare_response(
        &self,
        submission: &mut Submission,
        request: ParsedRequest,
        id: JobId,
    ) -> Result<(ParsedRequest, ReadPermit), ApiError> {
        let owner = submission.get_owner();
        let original_bytes = request.body.get().len();
        let (request, mut context) = self.expand_request(submission.api, request, (&owner, id)).await?;
        if request.metadata.is_stored && context.parent.is_none() {
            self.link_repeated_input(&owner, &request.body, &mut context).await?;
        }
        (submission.metadata, submission.response) = (request.metadata, Some(context));
        // A cached response would have another job's id and conversation.
        submission.stale_within_ms = None;
        if request.metadata.is_stored {
            submission.retention_ms = to_millis(self.settings.timeouts.response_retention);
        }
        let permit =
            self.repository.reserve_memory(request.body.get().len().saturating_sub(original_bytes)).await?;
        Ok((request, permit))
    }

    /// Sets `context.parent` if `request` starts with the whole input of the turn that produced its last output
    /// item. Many clients resend the conversation, which would otherwise be stored once per turn.
    async fn link_repeated_input(
        &self,
        owner: &str,
        request: &RawValue,
        context: &mut ResponseContext,
    ) -> Result<(), StoreError> {
        let input = items::list_input_items(request);
        let Some(id) = input.iter().rev().find_map(|item| items::get_output_item_id(item)) else {
            return Ok(());
        };
        let Some(parent) = self.repository.find_turn(owner, &id).await? else { return Ok(()) };
        let Some(history) = self.repository.read_history(&parent, 2 * request.get().len()).await? else {
            return Ok(());
        };
        context.origin = history.turns.last().map(|turn| turn.route.clone());
        let prefix = history.list_input();
        let is_prefix = prefix.len() <= input.len()
            && prefix.iter().zip(&input).all(|(stored, sent)| stored.get() == sent.get());
        if is_prefix && !history.turns.iter().any(|turn| turn.is_erased) {
            (context.parent, context.history_length, context.replaces_parent_output) =
                (Some(parent), prefix.len(), true);
        }
        Ok(())
    }

    /// Returns the request in the form that needs no state at the service, and what its job must record.
    async fn expand_request(
        &self,
        api_kind: ApiKind,
        request: ParsedRequest,
        (owner, id): (&str, JobId),
    ) -> Result<(ParsedRequest, ResponseContext), ApiError> {
        let (fields, metadata) = (Fields::from_raw(&request.body), request.metadata);
        let previous_id = fields.read::<String>("previous_response_id");
        let overrides = json!({
            "id": id.to_response_id(),
            "store": metadata.is_stored,
            "background": metadata.is_background,
            "previous_response_id": previous_id,
        });
        let mut context = ResponseContext {
            overrides: to_raw_value(&overrides)
                .ok()
                .filter(|_| api_kind == ApiKind::Responses)
                .map(Into::into),
            echoed_fields: output::select_echoed_fields(&fields),
            include: fields
                .get("include")
                .filter(|json| json.get().len() <= MAX_INCLUDE_BYTES)
                .and_then(|_| fields.read("include"))
                .unwrap_or_default(),
            ..ResponseContext::default()
        };
        let references: Vec<_> = items::list_input_items(&request.body)
            .iter()
            .filter_map(|item| items::parse_reference(item))
            .collect();
        if previous_id.is_none() && references.is_empty() {
            return Ok((request, context));
        }

        if references.len() > MAX_REFERENCES {
            return Err(ApiError::for_invalid_request(format!(
                "`input` has more than {MAX_REFERENCES} item references: compact the conversation"
            )));
        }
        let max_bytes = self.settings.limits.max_request_bytes;
        let mut history = History::default();
        if let Some(previous_id) = previous_id {
            (context.parent, history) = self.read_conversation(owner, &previous_id).await?;
        }
        let ids = references.iter().map(|reference| reference.id.clone()).collect();
        let referenced = self.repository.find_items(owner, ids, max_bytes).await?;
        let outputs = referenced.turns.iter().flat_map(|turn| &turn.output);
        let stored_items: HashMap<_, _> =
            outputs.filter_map(|item| Some((items::get_item_id(item)?, &**item))).collect();
        let (mut item_bytes, mut missing_index) = (0, None);
        for (index, reference) in references.iter().enumerate() {
            match stored_items.get(&reference.id) {
                Some(item) => item_bytes += item.get().len(),
                None if reference.is_required => missing_index = missing_index.or(Some(index)),
                None => {}
            }
        }
        let history_items = history.list_items();
        let history_bytes: usize = history_items.iter().map(|item| item.get().len()).sum();
        if request.body.get().len() + history_bytes + item_bytes > max_bytes {
            let message = format!(
                "the conversation exceeds {max_bytes} bytes: compact it, or raise OUTLAST__MAX_REQUEST_BYTES"
            );
            return Err(ApiError::new(Code::RequestTooLarge, message));
        }
        if let Some(index) = missing_index {
            let message = format!(
                "item reference {index} of `input` was not found: its response has expired, was deleted, or was not stored"
            );
            return Err(ApiError::new(Code::InvalidRequest, message));
        }

        context.history_length = history_items.len();
        context.origin = referenced.turns.last().or(history.turns.last()).map(|turn| turn.route.clone());
        let body = items::expand_request(&request.body, &history_items, &stored_items);
        let body = body.map_err(|error| ApiError::new(Code::InvalidJson, error.to_string()))?;
        let request = api_kind.get_protocol().parse_request(body, self.settings.limits.max_output_tokens)?;
        Ok((request, context))
    }

    async fn read_conversation(
        &self,
        owner: &str,
        response_id: &str,
    ) -> Result<(Option<TurnRef>, History), ApiError> {
        let build_error = |reason: &str| {
            ApiError::new(
                Code::PreviousResponseNotFound,
                format!("the response in `previous_response_id` {reason}"),
            )
        };
        let watcher = self.find_response(owner, response_id).await.map_err(|error| match error {
            ReadError::Store(error) => error.into(),
            ReadError::Corrupt => build_error("is corrupt in storage"),
        })?;
        let job = watcher.as_ref().map(|watcher| watcher.get_job());
        let turn = match job.map(|job| (job.status, job.turn.clone())) {
            None => return Err(build_error("was not found: it has expired, was deleted, or was not stored")),
            Some((Status::Queued | Status::Running, _)) => {
                return Err(build_error("has not finished: wait for it"));
            }
            Some((_, None)) => {
                return Err(build_error("has no output: continue from the response before it"));
            }
            Some((_, Some(turn))) => turn,
        };
        // Releases the record's memory before the conversation needs any.
        drop(watcher);
        let history = self.repository.read_history(&turn, self.settings.limits.max_request_bytes).await?;
        let history = history.ok_or_else(|| {
            build_error("has a conversation that is lost or exceeds OUTLAST__MAX_REQUEST_BYTES")
        })?;
        match history.turns.iter().find(|turn| turn.is_erased) {
            Some(erased) => Err(build_error(&format!(
                "continues {}, which was deleted: send the conversation in `input`",
                erased.job.to_response_id()
            ))),
            None => Ok((Some(turn), history)),
        }
    }
}
