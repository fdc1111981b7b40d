// The Flex Consumption plan and the Function App.

import { modelDeployment } from 'types.bicep'

param name string
param location string
param identityId string
param clientId string
param storageEndpoints object
param packageContainer string
param insightsName string
param deployments modelDeployment[]
@description('The endpoint of each deployment, in the order of `deployments`.')
param endpoints string[]
param functionTimeout string
param maximumInstanceCount int
param httpConcurrency int
param maxRequestMiB int
param allowedOrigins string[]
param alwaysReadyWorkers int
param alwaysReadyHttp int
param retentionDays int
param responseRetentionDays int
@secure()
param settings object

resource insights 'Microsoft.Insights/components@2020-02-02' existing = {
  name: insightsName
}

var deploymentSettings = [
  for (entry, index) in deployments: {
    'OUTLAST__DEPLOYMENTS__${toUpper(entry.label)}__ENDPOINT': endpoints[index]
    'OUTLAST__DEPLOYMENTS__${toUpper(entry.label)}__DEPLOYMENT': entry.deployment
    'OUTLAST__DEPLOYMENTS__${toUpper(entry.label)}__MODEL': entry.?model
    'OUTLAST__DEPLOYMENTS__${toUpper(entry.label)}__PRIORITY': entry.?priority
    'OUTLAST__DEPLOYMENTS__${toUpper(entry.label)}__WEIGHT': entry.?weight
    'OUTLAST__DEPLOYMENTS__${toUpper(entry.label)}__TPM': entry.?tpm
    'OUTLAST__DEPLOYMENTS__${toUpper(entry.label)}__RPM': entry.?rpm
  }
]

var baseSettings = {
  AzureWebJobsStorage__credential: 'managedidentity'
  AzureWebJobsStorage__clientId: clientId
  AzureWebJobsStorage__blobServiceUri: storageEndpoints.blob
  AzureWebJobsStorage__queueServiceUri: storageEndpoints.queue
  AzureWebJobsStorage__tableServiceUri: storageEndpoints.table
  AzureFunctionsJobHost__functionTimeout: functionTimeout
  APPLICATIONINSIGHTS_CONNECTION_STRING: insights.properties.ConnectionString
  APPLICATIONINSIGHTS_AUTHENTICATION_STRING: 'ClientId=${clientId};Authorization=AAD'
  AZURE_CLIENT_ID: clientId
  // Rejected requests do not trigger scale-out, so load shedding starts above httpConcurrency: at
  // httpConcurrency * 4/3 for bulk jobs, and at httpConcurrency * 2 for other jobs.
  // One third of maxConcurrentRequests remains available for submissions.
  OUTLAST__MAX_WAITING_REQUESTS: httpConcurrency * 2
  AzureFunctionsJobHost__extensions__http__maxConcurrentRequests: httpConcurrency * 3
  // The host buffers each request body before forwarding it to the handler, even on anonymous routes.
  FUNCTIONS_REQUEST_BODY_SIZE_LIMIT: maxRequestMiB * 1024 * 1024
  OUTLAST__MAX_REQUEST_BYTES: maxRequestMiB * 1024 * 1024
  OUTLAST__RETENTION: '${retentionDays}d'
  OUTLAST__RESPONSE_RETENTION: '${responseRetentionDays}d'
}

var allSettings = shallowMerge(concat([baseSettings], deploymentSettings, [settings]))

var alwaysReady = [
  { name: 'function:worker', instanceCount: alwaysReadyWorkers }
  { name: 'http', instanceCount: alwaysReadyHttp }
]

resource plan 'Microsoft.Web/serverfarms@2023-12-01' = {
  name: '${name}-plan'
  location: location
  kind: 'functionapp'
  sku: { name: 'FC1', tier: 'FlexConsumption' }
  properties: { reserved: true }
}

resource app 'Microsoft.Web/sites@2023-12-01' = {
  name: name
  location: location
  kind: 'functionapp,linux'
  identity: {
    type: 'UserAssigned'
    userAssignedIdentities: { '${identityId}': {} }
  }
  properties: {
    serverFarmId: plan.id
    httpsOnly: true
    keyVaultReferenceIdentity: identityId
    siteConfig: {
      minTlsVersion: '1.2'
      cors: empty(allowedOrigins) ? null : { allowedOrigins: allowedOrigins }
      appSettings: map(
        filter(items(allSettings), setting => setting.value != null),
        setting => { name: setting.key, value: string(setting.value) }
      )
    }
    functionAppConfig: {
      runtime: { name: 'custom', version: '1.0' }
      deployment: {
        storage: {
          type: 'blobContainer'
          value: '${storageEndpoints.blob}${packageContainer}'
          authentication: { type: 'UserAssignedIdentity', userAssignedIdentityResourceId: identityId }
        }
      }
      scaleAndConcurrency: {
        instanceMemoryMB: 2048
        maximumInstanceCount: maximumInstanceCount
        triggers: { http: { perInstanceConcurrency: httpConcurrency } }
        alwaysReady: filter(alwaysReady, group => group.instanceCount > 0)
      }
    }
  }
}

output hostName string = app.properties.defaultHostName
