//! Rules that are recorded and not enforced, while a policy is rolled out.

#[derive(Clone, Default, serde::Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Rollout")]
pub struct Settings {}
