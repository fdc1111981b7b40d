// Alerts when Azure reports scopeId (a resource, or any resource in a resource group) as unhealthy.

param name string
param scopeId string
param actionGroupId string

resource alert 'Microsoft.Insights/activityLogAlerts@2020-10-01' = {
  name: name
  location: 'global'
  properties: {
    description: 'Azure reports a resource that Outlast depends on as degraded or unavailable.'
    enabled: true
    scopes: [scopeId]
    condition: {
      allOf: [
        { field: 'category', equals: 'ResourceHealth' }
        {
          anyOf: [
            { field: 'properties.currentHealthStatus', equals: 'Degraded' }
            { field: 'properties.currentHealthStatus', equals: 'Unavailable' }
          ]
        }
      ]
    }
    actions: { actionGroups: [{ actionGroupId: actionGroupId }] }
  }
}
