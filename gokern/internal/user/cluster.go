package user

import (
	"slices"
	"strconv"
	"strings"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/fault"
)

// clusterOf returns a kernel's __cluster_dims__, or zeros.
func clusterOf(ptx, symbol string) (sizes [3]int64) {
	_, rest, _ := strings.Cut(ptx, ".entry "+symbol+"(")
	head, _, _ := strings.Cut(rest, "{")
	if _, numbers, found := strings.Cut(head, ".reqnctapercluster"); found {
		sizes = [3]int64{1, 1, 1}
		line, _, _ := strings.Cut(numbers, "\n")
		for i, number := range word.FindAllString(line, len(sizes)) {
			sizes[i], _ = strconv.ParseInt(number, 10, 64)
		}
	}
	return sizes
}

// InClusters returns the kernel as one whose launches have clusters of the given sizes.
func (k *Loaded) InClusters(sizes [3]int64) (*Loaded, error) {
	const most = driver.PortableCluster
	blocks := sizes[0] * sizes[1] * sizes[2]
	switch {
	case k.ownCluster == sizes:
		return k, nil
	case k.ownCluster != [3]int64{}:
		return nil, fault.New(fault.Value, "cluster is %v, but the kernel's __cluster_dims__ are %v", sizes, k.ownCluster)
	case slices.Min(sizes[:]) < 1 || slices.Max(sizes[:]) > most || blocks > most:
		return nil, fault.New(fault.Value, "cluster is %v, but must have from 1 to %d blocks", sizes, most)
	case blocks > 1 && k.gpu.Arch < 90:
		return nil, fault.New(fault.Value, "cluster is %v, but clusters need sm_90 or later, and the GPU is sm_%d", sizes, k.gpu.Arch)
	}
	clustered := *k
	clustered.cluster = driver.ClusterOf(sizes)
	return &clustered, nil
}
