// Application Insights, and the alerts that are not specific to a model resource.

param name string
param location string
param principalId string
param alertEmails string[]

var metricsPublisherRoleId = '3913510d-42f4-4e42-8a64-420c390055eb' // Monitoring Metrics Publisher

resource workspace 'Microsoft.OperationalInsights/workspaces@2023-09-01' = {
  name: '${name}-logs'
  location: location
  properties: {
    sku: { name: 'PerGB2018' }
    retentionInDays: 30
  }
}

resource insights 'Microsoft.Insights/components@2020-02-02' = {
  name: '${name}-insights'
  location: location
  kind: 'web'
  properties: {
    Application_Type: 'web'
    WorkspaceResourceId: workspace.id
    DisableLocalAuth: true
  }
}

resource roleAssignment 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  scope: insights
  name: guid(insights.id, principalId, metricsPublisherRoleId)
  properties: {
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', metricsPublisherRoleId)
    principalId: principalId
    principalType: 'ServicePrincipal'
  }
}

resource actionGroup 'Microsoft.Insights/actionGroups@2023-01-01' = {
  name: '${name}-operators'
  location: 'global'
  properties: {
    enabled: true
    groupShortName: 'outlast'
    emailReceivers: [
      for (address, index) in alertEmails: { name: 'email${index}', emailAddress: address, useCommonAlertSchema: true }
    ]
  }
}

// Not filtered by service: Azure renames its AI services, and a stale name would silence the alert.
resource serviceHealth 'Microsoft.Insights/activityLogAlerts@2020-10-01' = {
  name: '${name}-service-health'
  location: 'global'
  properties: {
    description: 'Azure has declared an incident that affects this subscription.'
    enabled: true
    scopes: [subscription().id]
    condition: {
      allOf: [
        { field: 'category', equals: 'ServiceHealth' }
        { field: 'properties.incidentType', equals: 'Incident' }
      ]
    }
    actions: { actionGroups: [{ actionGroupId: actionGroup.id }] }
  }
}

module resourceHealth 'resource-health.bicep' = {
  name: '${name}-resource-health'
  params: {
    name: '${name}-resource-health'
    scopeId: resourceGroup().id
    actionGroupId: actionGroup.id
  }
}

output insightsName string = insights.name
output actionGroupId string = actionGroup.id
