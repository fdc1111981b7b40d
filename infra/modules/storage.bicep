// The storage account shared by the Functions host and Outlast: the code package, job records and queues.

param name string
param location string
param sku string
param principalId string
param retentionDays int
param responseRetentionDays int
param enableLifecycleRule bool

var maxDeadlineDays = 7
// The lifecycle rule is a fallback for jobs that the hourly sweep missed, so the rule must trigger later.
// A conversation's expiry is rounded up by at most a thirtieth of its retention.
var lifecycleDeleteDays = maxDeadlineDays + max(retentionDays, responseRetentionDays + responseRetentionDays / 30) + 4

var roleIds = [
  'b7e6dc6d-f1e8-4753-8033-0f276bb0955b' // Storage Blob Data Owner: the host's keys and locks, and the jobs
  '974c5e8b-45b9-4653-ba55-5f855dd0fb88' // Storage Queue Data Contributor: narrower roles cannot update a message
  '0a9a7e1f-b9d0-4cc4-a60d-0319b160aaa3' // Storage Table Data Contributor: the host's diagnostic events
]

resource account 'Microsoft.Storage/storageAccounts@2023-05-01' = {
  name: name
  location: location
  kind: 'StorageV2'
  sku: { name: sku }
  properties: {
    allowSharedKeyAccess: false
    allowBlobPublicAccess: false
    defaultToOAuthAuthentication: true
    minimumTlsVersion: 'TLS1_2'
    supportsHttpsTrafficOnly: true
  }
}

resource blobs 'Microsoft.Storage/storageAccounts/blobServices@2023-05-01' = {
  parent: account
  name: 'default'
  properties: {
    // Soft delete or versioning would retain a prompt after the client deleted its job.
    deleteRetentionPolicy: { enabled: false }
    isVersioningEnabled: false
  }

  resource package 'containers' = {
    name: 'package'
  }

  resource jobs 'containers' = {
    name: 'outlast'
  }
}

resource queues 'Microsoft.Storage/storageAccounts/queueServices@2023-05-01' = {
  parent: account
  name: 'default'

  resource interactive 'queues' = {
    name: 'chat-jobs'
  }

  resource bulk 'queues' = {
    name: 'chat-jobs-bulk'
  }
}

resource lifecycle 'Microsoft.Storage/storageAccounts/managementPolicies@2023-05-01' = {
  parent: account
  name: 'default'
  properties: {
    policy: {
      rules: [
        {
          name: 'deleteExpiredJobs'
          type: 'Lifecycle'
          enabled: enableLifecycleRule
          definition: {
            filters: {
              blobTypes: ['blockBlob', 'appendBlob']
              prefixMatch: ['${blobs::jobs.name}/jobs/', '${blobs::jobs.name}/keys/', '${blobs::jobs.name}/responses/']
            }
            actions: {
              baseBlob: { delete: { daysAfterModificationGreaterThan: lifecycleDeleteDays } }
            }
          }
        }
      ]
    }
  }
}

resource roleAssignments 'Microsoft.Authorization/roleAssignments@2022-04-01' = [
  for roleId in roleIds: {
    scope: account
    name: guid(account.id, principalId, roleId)
    properties: {
      roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roleId)
      principalId: principalId
      principalType: 'ServicePrincipal'
    }
  }
]

output name string = account.name
output endpoints object = account.properties.primaryEndpoints
output packageContainer string = blobs::package.name
