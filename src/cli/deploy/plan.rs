//! The limits of each hosting plan.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
pub enum Plan {
    #[strum(to_string = "the Consumption plan")]
    Consumption,
    #[value(alias = "flex-consumption")]
    #[strum(to_string = "the Flex Consumption plan")]
    Flex,
    #[strum(to_string = "the Premium plan")]
    Premium,
    #[strum(to_string = "the Dedicated plan")]
    Dedicated,
    #[strum(to_string = "Container Apps")]
    ContainerApps,
}

impl Plan {
    /// A value of `WEBSITE_SKU` that selects this plan's host defaults.
    pub(super) fn get_sku(self) -> &'static str {
        match self {
            Plan::Consumption => "Dynamic",
            Plan::Flex => "FlexConsumption",
            Plan::Premium => "ElasticPremium",
            Plan::Dedicated | Plan::ContainerApps => "Standard",
        }
    }

    pub(super) fn get_max_timeout(self) -> Option<Duration> {
        (self == Plan::Consumption).then_some(Duration::from_mins(10))
    }

    /// The limit on active outbound connections per instance.
    pub(super) fn get_connection_limit(self) -> Option<usize> {
        (self == Plan::Consumption).then_some(600)
    }

    pub(super) fn describe_grace_period(self) -> &'static str {
        match self {
            Plan::Consumption => "Scale-in and platform updates give a running invocation up to 10 minutes.",
            Plan::Flex | Plan::Premium => {
                "Scale-in gives a running invocation up to 60 minutes, and a platform update 10 minutes."
            }
            Plan::Dedicated => "A platform update gives a running invocation 10 minutes.",
            Plan::ContainerApps => {
                "Scale-in and new revisions stop a replica after its terminationGracePeriodSeconds."
            }
        }
    }

    pub(super) fn get_caveat(self) -> Option<&'static str> {
        match self {
            Plan::Consumption => {
                Some("Linux Consumption retires on 30 September 2028; Flex Consumption replaces it.")
            }
            Plan::Dedicated => {
                Some("Enable Always On, or the host becomes idle and stops polling the queues.")
            }
            Plan::Flex | Plan::Premium | Plan::ContainerApps => None,
        }
    }
}
