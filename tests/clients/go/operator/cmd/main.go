// Package cmd starts an operator in kubebuilder's layout, for `--operator`. Its manifests are in ../config.
//
// For each Widget, it keeps a ConfigMap with the Widget's size and colour, and with what its own Pod has given it.
// The flawed operator drops the error of a failed update.
package cmd

import (
	"flag"

	"k8s.io/klog/v2"
	ctrl "sigs.k8s.io/controller-runtime"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	hooks "sigs.k8s.io/controller-runtime/pkg/webhook"

	"shardgate.test/clients/operator/internal/controller"
	"shardgate.test/clients/operator/internal/webhook"
)

// Main runs the operator with these flags, until it is stopped.
func Main(isFlawed bool, args []string) error {
	flags := flag.NewFlagSet("operator", flag.ExitOnError)
	elects := flags.Bool("leader-elect", false, "run only as the leader")
	metricsAddress := flags.String("metrics-bind-address", "0", "where to serve metrics")
	port := flags.Int("webhook-port", 9443, "where to serve the webhooks")
	greeting := flags.String("greeting-file", "", "a file whose text goes into each ConfigMap")
	if err := flags.Parse(args); err != nil {
		return err
	}
	ctrl.SetLogger(klog.Background())
	config, err := ctrl.GetConfig()
	if err != nil {
		return err
	}
	mgr, err := ctrl.NewManager(config, ctrl.Options{
		LeaderElection:   *elects,
		LeaderElectionID: "widgets.shardgate.test",
		Metrics:          metrics.Options{BindAddress: *metricsAddress},
		WebhookServer:    hooks.NewServer(hooks.Options{Host: "127.0.0.1", Port: *port}),
	})
	if err != nil {
		return err
	}
	webhook.Register(mgr.GetWebhookServer())
	reconciler := &controller.WidgetReconciler{Client: mgr.GetClient(), GreetingFile: *greeting, IsFlawed: isFlawed}
	if err := reconciler.SetupWithManager(mgr); err != nil {
		return err
	}
	return mgr.Start(ctrl.SetupSignalHandler())
}
