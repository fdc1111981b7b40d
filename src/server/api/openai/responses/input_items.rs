//! Lists the items that a response was generated from, including those of earlier turns.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::request::Parts;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::job::Job;
use crate::protocol::responses::items;
use crate::server::api::openai::error::{SdkError, SdkErrorResponse};
use crate::server::api::request_url::get_query_parameter;
use crate::server::api::{Api, ApiError};
use crate::storage::StoreError;

const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 100;

/// List a response's input items
#[utoipa::path(
    get,
    path = "/openai/v1/responses/{id}/input_items",
    tag = "openai",
    security(("client_bearer" = []), ("client_key" = [])),
    params(("id" = String, Path),
        ("after" = Option<String>, Query, nullable = false, description = "An item id"),
        ("limit" = Option<u32>, Query, nullable = false, minimum = 1, maximum = 100),
        ("order" = Option<String>, Query, nullable = false, description = "`asc`, or `desc` (the default)"),
    ),
    responses(
        (status = 200, description = "One page of items", body = Object),
        (status = "default", response = SdkErrorResponse),
    )
)]
pub(super) async fn list_input_items(
    State(api): State<Arc<Api>>,
    request_parts: Parts,
) -> Result<Json<Value>, SdkError> {
    let job = api.get_requested_response(&request_parts).await?.record.job;
    let get_parameter = |name| get_query_parameter(&request_parts, name);
    let limit = get_parameter("limit").map_or(Some(DEFAULT_LIMIT), |text| text.parse().ok());
    let limit = limit.filter(|limit| (1..=MAX_LIMIT).contains(limit));
    let limit = limit
        .ok_or_else(|| ApiError::for_invalid_request(format!("`limit` must be from 1 to {MAX_LIMIT}")))?;

    let input = read_input(&api, &job).await?;
    let build_default_id = |index| format!("{}_{index}", job.id.to_response_id().replace("resp_", "item_"));
    let get_id = |index: usize| items::get_item_id(&input[index]).unwrap_or_else(|| build_default_id(index));
    let mut indices: Vec<_> = (0..input.len()).collect();
    match get_parameter("order").map(|order| order.to_ascii_lowercase()).as_deref() {
        None | Some("desc") => indices.reverse(),
        Some("asc") => {}
        Some(_) => return Err(ApiError::for_invalid_request("`order` must be asc or desc").into()),
    }
    if let Some(after) = get_parameter("after") {
        // The last match, so that a repeated id cannot make a client read the same page indefinitely.
        let position = indices.iter().rposition(|&index| get_id(index) == after);
        indices.drain(
            ..=position
                .ok_or_else(|| ApiError::for_invalid_request("`after` is not the id of an input item"))?,
        );
    }
    let data: Vec<_> = indices
        .iter()
        .take(limit)
        .map(|&index| items::normalize_item(&input[index], get_id(index)))
        .collect();
    let [first_id, last_id] = [data.first(), data.last()].map(|item| item.map(|item| &item["id"]));
    Ok(Json(
        json!({"object": "list", "data": data, "first_id": first_id, "last_id": last_id, "has_more": indices.len() > limit}),
    ))
}

/// Empty for a job that ended without a response, because its request has been deleted.
async fn read_input(api: &Api, job: &Job) -> Result<Vec<Box<RawValue>>, StoreError> {
    let Some(turn) = &job.turn else {
        let blob = api.repository.read_request_blob(job).await?;
        let input = job.select_request(blob.as_deref()).map(items::list_input_items).unwrap_or_default();
        return Ok(input.into_iter().map(|item| item.into_owned()).collect());
    };
    let history = api.repository.read_history(turn, usize::MAX).await?.unwrap_or_default();
    Ok(history.list_input().into_iter().map(ToOwned::to_owned).collect())
}
