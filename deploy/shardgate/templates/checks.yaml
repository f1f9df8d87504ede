{{- /* Renders nothing. Refuses, all at once, what values.schema.json cannot see or cannot explain. */ -}}
{{- $values := .Values -}}
{{- $problems := list -}}

{{- if not $values.image.repository -}}
  {{- $problems = append $problems "image.repository: missing; there is no published image, so build the Dockerfile and push it" -}}
{{- end -}}
{{- if not $values.listen.tlsSecret -}}
  {{- $problems = append $problems "listen.tlsSecret: missing; name a Secret with tls.crt and tls.key" -}}
{{- end -}}
{{- if not $values.admin.token.secret -}}
  {{- $problems = append $problems "admin.token.secret: missing; name a Secret with the admin token, which the replicas share" -}}
{{- end -}}
{{- with $values.admin -}}
  {{- if and (.readToken).secret (eq (.readToken).secret .token.secret) (eq ((.readToken).key | default "token") (.token.key | default "token")) -}}
    {{- $problems = append $problems "admin.readToken: the same as admin.token; name another Secret or key, with a different token" -}}
  {{- end -}}
  {{- if and .clientCA (not (or .operators .viewers)) -}}
    {{- $problems = append $problems "admin.clientCA: admits nobody; name users or groups in admin.operators or admin.viewers" -}}
  {{- else if and (or .operators .viewers) (not .clientCA) -}}
    {{- $problems = append $problems "admin.clientCA: missing; admin.operators and admin.viewers need the CA that signs their certificates" -}}
  {{- end -}}
  {{- range $role, $names := pick . "operators" "viewers" -}}
    {{- range $index, $name := $names -}}
      {{- if has $name (list "user:" "group:") -}}
        {{- $problems = append $problems (printf "admin.%s[%d]: a name must follow %q" $role $index $name) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if eq (int $values.admin.port) (int $values.listen.port) -}}
  {{- $problems = append $problems "admin.port: the same as listen.port; give the admin API its own port" -}}
{{- end -}}
{{- if not (regexMatch "^[a-z][-a-z0-9]*$" (include "shardgate.fullname" .)) -}}
  {{- $problems = append $problems (printf "fullnameOverride: needed, since %q is not a valid name for a Service" (include "shardgate.fullname" .)) -}}
{{- end -}}
{{- if not (or $values.serviceAccount.create $values.serviceAccount.name) -}}
  {{- $problems = append $problems "serviceAccount.name: missing; with `create: false`, name an existing one" -}}
{{- end -}}

{{- if not $values.shards -}}
  {{- $problems = append $problems "shards: declare at least one shard" -}}
{{- end -}}
{{- $shards := list -}}
{{- $kinds := list -}}
{{- range $index, $shard := $values.shards -}}
  {{- $kind := .kind | default "kcp" -}}
  {{- if has .name $shards -}}
    {{- $problems = append $problems (printf "shards[%d].name: two shards are named %q" $index .name) -}}
  {{- end -}}
  {{- if and .url .urls -}}
    {{- $problems = append $problems (printf "shards[%d].urls: give `url` or `urls`, but not both" $index) -}}
  {{- else if not (or .url .urls) -}}
    {{- $problems = append $problems (printf "shards[%d].url: missing; give it, or `urls` for several API servers" $index) -}}
  {{- end -}}
  {{- if and $values.authentication (not .proxyClient) -}}
    {{- $problems = append $problems (printf "shards[%d].proxyClient: missing; with `authentication`, the gate needs a certificate to say who is calling" $index) -}}
  {{- end -}}
  {{- if and .lookupKubeconfig (ne $kind "kcp") -}}
    {{- $problems = append $problems (printf "shards[%d].lookupKubeconfig: only a shard of `kind: kcp` has workspace paths; for `shardgate move`, put it in that command's own config" $index) -}}
  {{- end -}}
  {{- $shards = append $shards .name -}}
  {{- $kinds = append $kinds $kind -}}
{{- end -}}
{{- if and $values.kcp (gt (len $shards) 1) -}}
  {{- $problems = append $problems "kcp: a gate that follows kcp has exactly one shard; install one release for each" -}}
{{- end -}}

{{- $clusters := list -}}
{{- $plain := dict -}}
{{- $ports := list (int $values.listen.port) (int $values.admin.port) (int $values.service.port) -}}
{{- range $index, $cluster := $values.clusters -}}
  {{- if has .name $clusters -}}
    {{- $problems = append $problems (printf "clusters[%d].name: two clusters are named %q" $index .name) -}}
  {{- end -}}
  {{- if and (or .shard (gt (len $shards) 1)) (not (has .shard $shards)) -}}
    {{- $problems = append $problems (printf "clusters[%d].shard: name one of %s" $index (join ", " $shards)) -}}
  {{- end -}}
  {{- with .listen -}}
    {{- if has (int .port) $ports -}}
      {{- $problems = append $problems (printf "clusters[%d].listen.port: give this cluster a port of its own" $index) -}}
    {{- end -}}
    {{- $ports = append $ports (int .port) -}}
  {{- end -}}
  {{- range $at, $shard := $values.shards -}}
    {{- if eq ($cluster.shard | default .name) .name -}}
      {{- if eq (.kind | default "kcp") "kubernetes" }}{{ $_ := set $plain .name true }}{{ end -}}
      {{- if and (or $cluster.clientCA $cluster.requestHeader) (not .proxyClient) -}}
        {{- $problems = append $problems (printf "shards[%d].proxyClient: missing; with a cluster's own CA, the gate needs a certificate to say who is calling" $at) -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
  {{- $clusters = append $clusters .name -}}
{{- end -}}
{{- if and $values.authentication (gt (len $plain) 1) -}}
  {{- $problems = append $problems "authentication: with clusters on several shards, its certificates would count in all of them; give each cluster its own clientCA or requestHeader" -}}
{{- end -}}
{{- with $values.defaultCluster -}}
  {{- if not (has "kubernetes" $kinds) -}}
    {{- $problems = append $problems "defaultCluster: only for shards of `kind: kubernetes`" -}}
  {{- else if not (has . ($clusters | default (list "default"))) -}}
    {{- $problems = append $problems (printf "defaultCluster: declare %q under `clusters`" .) -}}
  {{- end -}}
{{- end -}}

{{- with $values.prometheusRule -}}
  {{- if and .enabled (not .selector) (not $values.serviceMonitor.enabled) -}}
    {{- $problems = append $problems "prometheusRule.selector: missing; without the ServiceMonitor, give the label matchers of this release's series" -}}
  {{- end -}}
  {{- $alerts := list -}}
  {{- range $.Files.Get "alerts.yaml" | fromYamlArray }}{{ $alerts = append $alerts .alert }}{{ end -}}
  {{- range .without -}}
    {{- if not (has . $alerts) -}}
      {{- $problems = append $problems (printf "prometheusRule.without: %q is none of %s" . (join ", " $alerts)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- if $problems }}{{ fail (printf "bad values:\n- %s" (join "\n- " $problems)) }}{{ end -}}
