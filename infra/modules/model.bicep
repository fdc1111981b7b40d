// The role assignment and alerts for one existing model resource. They are deployed to its resource group,
// which may be in another subscription.

param appName string
param accountName string
param deploymentNames string[]
param principalId string
param actionGroupId string
param throttledCallsThreshold int
param serverErrorPercentThreshold int
param responseSecondsThreshold int

var openAiUserRoleId = '5e0bd9bd-7b93-4f28-af87-19fc36ad61bd' // Cognitive Services OpenAI User

var deploymentDimension = { name: 'ModelDeploymentName', operator: 'Include', values: deploymentNames }

var alerts = [
  {
    name: '429'
    description: 'A deployment is throttling calls, which delays jobs. `outlast diagnose` shows whether the cause is your quota or Azure\'s capacity.'
    severity: 3
    window: 'PT5M'
    metric: 'AzureOpenAIRequests'
    dimensions: [deploymentDimension, { name: 'StatusCode', operator: 'Include', values: ['429'] }]
    aggregation: 'Total'
    operator: 'GreaterThan'
    threshold: throttledCallsThreshold
  }
  {
    name: '5xx'
    description: 'A deployment is failing calls. Run `outlast diagnose`, then check Service Health.'
    severity: 1
    window: 'PT5M'
    metric: 'AzureOpenAIAvailabilityRate'
    dimensions: [deploymentDimension]
    aggregation: 'Average'
    operator: 'LessThan'
    threshold: 100 - serverErrorPercentThreshold
  }
  {
    name: 'slow'
    description: 'A deployment has high latency. Check in `outlast report` whether response length has also increased.'
    severity: 2
    window: 'PT15M'
    metric: 'AzureOpenAITTLTInMS'
    dimensions: [deploymentDimension]
    aggregation: 'Average'
    operator: 'GreaterThan'
    threshold: responseSecondsThreshold * 1000
  }
]

resource account 'Microsoft.CognitiveServices/accounts@2023-05-01' existing = {
  name: accountName
}

resource roleAssignment 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  scope: account
  name: guid(account.id, principalId, openAiUserRoleId)
  properties: {
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', openAiUserRoleId)
    principalId: principalId
    principalType: 'ServicePrincipal'
  }
}

resource metricAlerts 'Microsoft.Insights/metricAlerts@2018-03-01' = [
  for alert in alerts: {
    name: '${appName}-${accountName}-${alert.name}'
    location: 'global'
    properties: {
      description: alert.description
      enabled: true
      severity: alert.severity
      scopes: [account.id]
      evaluationFrequency: 'PT1M'
      windowSize: alert.window
      autoMitigate: true
      criteria: {
        'odata.type': 'Microsoft.Azure.Monitor.SingleResourceMultipleMetricCriteria'
        allOf: [
          {
            criterionType: 'StaticThresholdCriterion'
            name: alert.metric
            metricNamespace: 'Microsoft.CognitiveServices/accounts'
            metricName: alert.metric
            dimensions: alert.dimensions
            timeAggregation: alert.aggregation
            operator: alert.operator
            threshold: alert.threshold
          }
        ]
      }
      actions: [{ actionGroupId: actionGroupId }]
    }
  }
]

module resourceHealth 'resource-health.bicep' = {
  name: '${appName}-health-${uniqueString(account.id)}'
  params: {
    name: '${appName}-${accountName}-health'
    scopeId: account.id
    actionGroupId: actionGroupId
  }
}

// A Foundry resource has several endpoints, and the primary one is not the documented OpenAI API endpoint.
output endpoint string = account.properties.endpoints[?'OpenAI Language Model Instance API'] ?? account.properties.endpoint
