//! The routes and dashboard controls that inject and clear faults in simulated regions.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::routing::{get, put};
use axum::{Extension, Json, Router};

use crate::job::Code;
use crate::server::{Api, ApiError, DashboardPage};
use crate::upstream::simulator::{InjectedFault, Simulator};

type RegionFaults = Json<BTreeMap<String, Option<InjectedFault>>>;

/// The routes of `api`, plus fault injection.
pub fn build_router(api: &std::sync::Arc<Api>, simulator: Simulator) -> Router {
    let routes = Router::new()
        .route("/ops/regions", get(list_regions))
        .route("/ops/regions/{name}/{fault}", put(inject_fault))
        .with_state(simulator);
    api.build_router(routes).layer(Extension(DashboardPage::new(include_str!("dashboard_controls.js"))))
}

async fn list_regions(State(simulator): State<Simulator>) -> RegionFaults {
    let regions = simulator.list_regions().iter();
    Json(regions.map(|region| (region.get_name().to_owned(), InjectedFault::from_region(region))).collect())
}

async fn inject_fault(
    State(simulator): State<Simulator>,
    Path((region_name, fault_name)): Path<(String, String)>,
) -> Result<RegionFaults, ApiError> {
    let region = simulator.find_region(&region_name);
    let region = region.ok_or_else(|| ApiError::new(Code::NotFound, "simulated region not found"))?;
    let fault: InjectedFault = serde_json::from_value(fault_name.into())
        .map_err(|error| ApiError::new(Code::InvalidRequest, error.to_string()))?;
    fault.inject_fault(region);
    Ok(list_regions(State(simulator)).await)
}
