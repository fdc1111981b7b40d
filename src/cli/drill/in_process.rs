//! Runs the app in this process, without sockets or disk I/O.

use std::sync::Arc;

use async_trait::async_trait;
use axum::Router;
use axum::body::Body;
use tower::ServiceExt;

use super::{OutlastClient, Scenario};
use crate::config::Settings;
use crate::runtime::{Clock, RuntimeContext, Transport};
use crate::server::{Access, App, AppDependencies, start_triggers};
use crate::storage::Store;
use crate::upstream::simulator::{Region, Simulator};

/// One HTTP instance, and worker instances that share only the store. All instances stop on drop.
pub struct InProcessApp {
    instances: Vec<App>,
}

impl InProcessApp {
    pub fn start(
        settings: &Settings,
        regions: &[Region],
        worker_count: u64,
        store: Arc<dyn Store>,
        clock: Clock,
    ) -> InProcessApp {
        let simulator = Arc::new(Simulator::new(regions.iter().cloned()));
        let start_instance = |seed| {
            App::start(AppDependencies {
                settings: settings.clone(),
                access: Access::Loopback,
                context: RuntimeContext::for_simulation(clock, seed),
                store: store.clone(),
                model_transport: simulator.clone(),
                webhook_transport: simulator.clone(),
            })
        };
        let instances: Vec<App> = (0..=worker_count).map(start_instance).collect();
        for worker in &instances[1..] {
            start_triggers(worker);
        }
        InProcessApp { instances }
    }

    pub fn build_settings(scenario: &Scenario, regions: &[Region]) -> Settings {
        let endpoints = regions.iter().map(Region::get_endpoint).collect();
        Settings::from_vars(scenario.build_settings(regions, endpoints), None)
    }

    pub fn create_client(&self) -> OutlastClient {
        let transport = Arc::new(RouterTransport(self.instances[0].router.clone()));
        OutlastClient { transport, base_url: "http://localhost/api".into(), key: "drill".into() }
    }
}

impl Drop for InProcessApp {
    fn drop(&mut self) {
        self.instances.iter().for_each(|instance| instance.context.stop());
    }
}

struct RouterTransport(Router);

#[async_trait]
impl Transport for RouterTransport {
    async fn send(&self, request: reqwest::Request) -> Result<reqwest::Response, String> {
        let request = http::Request::<reqwest::Body>::try_from(request).map_err(|error| error.to_string())?;
        let Ok(response) = self.0.clone().oneshot(request.map(Body::new)).await;
        Ok(response.map(|body| reqwest::Body::wrap_stream(body.into_data_stream())).into())
    }
}
