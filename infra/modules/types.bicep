@export()
@sealed()
type modelDeployment = {
  @description('An alphanumeric label for the deployment. It appears in settings, logs and the dashboard.')
  label: string

  @description('The id of an Azure OpenAI or Foundry resource that has a custom subdomain, which Entra authentication requires.')
  resourceId: string

  @description('The deployment\'s name in that resource.')
  deployment: string

  @description('The model name that clients request. Defaults to the deployment name.')
  model: string?

  @description('Deployments with lower values are tried first.')
  priority: int?

  weight: int?
  tpm: int?
  rpm: int?
}
