// Deploys Outlast on Flex Consumption for existing model resources. It stores no storage or model keys.

import { modelDeployment } from 'modules/types.bicep'

@description('The Function App\'s name, which is also its host name. It must be unique across Azure.')
@minLength(2)
@maxLength(32)
param name string = 'outlast-${uniqueString(resourceGroup().id)}'

@description('A region that has Flex Consumption and, for zone-redundant storage, availability zones.')
param location string = resourceGroup().location

@description('The model deployments to call. List two regions to tolerate a regional outage.')
@minLength(1)
param deployments modelDeployment[]

@description('Email addresses for alerts. If empty, alerts appear only in the portal.')
param alertEmails string[] = []

@description('The host\'s invocation timeout, as hh:mm:ss. The model call timeout is two minutes shorter.')
param functionTimeout string = '00:30:00'

@description('The maximum instance count for each scale group: HTTP, worker and bulk. Jobs waiting for quota also trigger scale-out, so set maximumInstanceCount to about the number of concurrent calls that your quota allows, divided by 200.')
@minValue(1)
@maxValue(1000)
param maximumInstanceCount int = 4

@description('Concurrent HTTP requests per instance at which the app scales out. Most requests are idle long polls, so the default is far above Azure\'s default.')
@minValue(4)
@maxValue(500)
param httpConcurrency int = 200

@description('The maximum request body size, in MiB. The host uses at least twice the body size in memory.')
@minValue(1)
@maxValue(100)
param maxRequestMiB int = 72

@description('CORS origins allowed to send preflighted requests, such as DELETE on a job. The host handles preflight requests.')
param allowedOrigins string[] = []

@description('Worker instances that never scale to zero. They are billed while idle, and avoid cold starts.')
@minValue(0)
param alwaysReadyWorkers int = 0

@description('HTTP instances that never scale to zero. They are billed while idle, and avoid cold starts.')
@minValue(0)
param alwaysReadyHttp int = 0

@description('Days to retain a job after it reaches a terminal state.')
@minValue(1)
@maxValue(365)
param retentionDays int = 3

@description('Days to retain a stored response of the Responses API.')
@minValue(1)
@maxValue(365)
param responseRetentionDays int = 30

@description('Use Standard_LRS only in a region that has no availability zones.')
param storageSku 'Standard_ZRS' | 'Standard_GZRS' | 'Standard_LRS' = 'Standard_ZRS'

@description('Alert when a deployment returns more than this number of 429 responses in five minutes.')
param throttledCallsThreshold int = 100

@description('Alert when a deployment returns 5xx for more than this percentage of calls.')
@minValue(0)
@maxValue(99)
param serverErrorPercentThreshold int = 5

@description('Alert when a deployment\'s average time to the last byte exceeds this number of seconds.')
param responseSecondsThreshold int = 120

@description('Additional app settings by name, such as OUTLAST__CLIENTS__WEB__KEY. See docs/settings.md.')
@secure()
param settings object = {}

var resourceIds = union(map(deployments, entry => toLower(entry.resourceId)), [])

// User-assigned, so that the role assignments exist before the app first starts.
resource identity 'Microsoft.ManagedIdentity/userAssignedIdentities@2023-01-31' = {
  name: '${name}-identity'
  location: location
}

module storage 'modules/storage.bicep' = {
  name: '${name}-storage'
  params: {
    name: 'outlast${uniqueString(resourceGroup().id, name)}'
    location: location
    sku: storageSku
    principalId: identity.properties.principalId
    retentionDays: retentionDays
    responseRetentionDays: responseRetentionDays
    // If a setting overrides either retention, the lifecycle rule could delete jobs too early.
    enableLifecycleRule: !contains(settings, 'OUTLAST__RETENTION') && !contains(settings, 'OUTLAST__RESPONSE_RETENTION')
  }
}

module monitoring 'modules/monitoring.bicep' = {
  name: '${name}-monitoring'
  params: {
    name: name
    location: location
    principalId: identity.properties.principalId
    alertEmails: alertEmails
  }
}

module models 'modules/model.bicep' = [
  for id in resourceIds: {
    name: '${name}-model-${uniqueString(id)}'
    scope: resourceGroup(split(id, '/')[2], split(id, '/')[4])
    params: {
      appName: name
      accountName: last(split(id, '/'))
      deploymentNames: union(
        map(filter(deployments, entry => toLower(entry.resourceId) == id), entry => entry.deployment),
        []
      )
      principalId: identity.properties.principalId
      actionGroupId: monitoring.outputs.actionGroupId
      throttledCallsThreshold: throttledCallsThreshold
      serverErrorPercentThreshold: serverErrorPercentThreshold
      responseSecondsThreshold: responseSecondsThreshold
    }
  }
]

module app 'modules/app.bicep' = {
  name: '${name}-app'
  params: {
    name: name
    location: location
    identityId: identity.id
    clientId: identity.properties.clientId
    storageEndpoints: storage.outputs.endpoints
    packageContainer: storage.outputs.packageContainer
    insightsName: monitoring.outputs.insightsName
    deployments: deployments
    endpoints: [for entry in deployments: models[indexOf(resourceIds, toLower(entry.resourceId))].outputs.endpoint]
    functionTimeout: functionTimeout
    maximumInstanceCount: maximumInstanceCount
    httpConcurrency: httpConcurrency
    maxRequestMiB: maxRequestMiB
    allowedOrigins: allowedOrigins
    alwaysReadyWorkers: alwaysReadyWorkers
    alwaysReadyHttp: alwaysReadyHttp
    retentionDays: retentionDays
    responseRetentionDays: responseRetentionDays
    settings: settings
  }
}

output appName string = name
output url string = 'https://${app.outputs.hostName}/api'
output storageAccount string = storage.outputs.name
