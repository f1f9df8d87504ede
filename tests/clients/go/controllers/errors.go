package controllers

import (
	"errors"
	"net/http"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// isGone goes by the code, since a 410 may have the reason Gone or Expired.
func isGone(err error) bool {
	return code(err) == http.StatusGone
}

// isTooLarge also reads the message, since old servers and some proxies give no cause.
func isTooLarge(err error) bool {
	return apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge) ||
		code(err) == http.StatusGatewayTimeout && strings.Contains(err.Error(), "Too large resource version")
}

func code(err error) int32 {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		return status.ErrStatus.Code
	}
	return 0
}
