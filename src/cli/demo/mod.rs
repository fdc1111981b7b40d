//! The app on simulated regions. The demo reads no user settings, so it cannot access the user's resources.

mod fault_injection;
mod walkthrough;
mod worker_restart;

use std::sync::Arc;

use axum::Router;

pub use self::walkthrough::run_walkthrough;
use crate::config::{Client, Mode, Settings};
use crate::runtime::RuntimeContext;
use crate::server::{Access, App, AppDependencies, start_triggers};
use crate::storage::Store;
use crate::upstream::simulator::{InjectedFault, Profile, Region, ResponseLength, Simulator};

const MODEL: &str = "simulated";
const CLIENT_KEY: &str = "demo";
/// In order of priority.
const REGION_NAMES: [&str; 2] = ["east", "west"];

pub struct Demo {
    pub simulator: Simulator,
    pub router: Router,
}

impl Demo {
    pub fn start(store: Arc<dyn Store>) -> Demo {
        let simulator = create_simulator();
        let app = start_app(&simulator, store);
        Demo { router: fault_injection::build_router(&app.api, simulator.clone()), simulator }
    }
}

fn create_simulator() -> Simulator {
    let profile =
        Profile { length: ResponseLength::LogNormal { median: 100, sigma: 0.3 }, ..Profile::default() }
            .with_quota(InjectedFault::DEFAULT_QUOTA);
    Simulator::new(REGION_NAMES.map(|name| Region::new(name, profile.clone(), rand::random())))
}

fn start_app(simulator: &Simulator, store: Arc<dyn Store>) -> App {
    let app = App::start(AppDependencies {
        settings: build_settings(simulator),
        access: Access::Demo,
        context: RuntimeContext::for_production(),
        store,
        model_transport: Arc::new(simulator.clone()),
        webhook_transport: Arc::new(simulator.clone()),
    });
    start_triggers(&app);
    app
}

fn build_settings(simulator: &Simulator) -> Settings {
    let deployment_vars = simulator.list_regions().iter().zip(1_u32..).flat_map(|(region, priority)| {
        let tpm_var = (region.get_setting_name("TPM"), InjectedFault::DEFAULT_QUOTA.tpm.to_string());
        region.build_settings(region.get_endpoint(), MODEL, priority).into_iter().chain([tpm_var])
    });
    // Added after settings validation, which would reject `CLIENT_KEY` as too short.
    let clients = vec![Client { name: "demo".to_owned(), key: CLIENT_KEY.into() }];
    Settings { clients, ..Settings::for_mode(Mode::Standalone, deployment_vars, None) }
}
