# One pod a node, each with all its GPUs. Set the image, the volume claim and the arguments, then:
#
#     kubectl apply -f launch/kubernetes.yaml
#
# For another number of nodes change `completions`, `parallelism` and --distributed.processes together. The pods
# need no access to the Kubernetes API.
#
# Kubernetes starts pods one by one. Where nodes are scarce, use a gang scheduler such as Kueue, which starts all or none.
apiVersion: v1
kind: Service
metadata:
  name: jaxhp
spec:
  clusterIP: None # headless, so that pod 0 gets the name jaxhp-0.jaxhp
  publishNotReadyAddresses: true
  selector:
    job-name: jaxhp
---
apiVersion: batch/v1
kind: Job
metadata:
  name: jaxhp
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # When one pod ends, so do the others. All are replaced, and the run resumes from its newest checkpoint.
  backoffLimit: 20 # counts pods, so allow several for each node
  podFailurePolicy:
    rules:
      - action: Ignore # evicted or preempted
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore # saved and stopped, because some pod got SIGTERM
        onExitCodes: {operator: In, values: [143]}
      # Status 2 is retried too: a lost node's lock on the run can outlast it by a minute or two.
  template:
    spec:
      subdomain: jaxhp
      restartPolicy: Never
      terminationGracePeriodSeconds: 300 # for the steps in flight and a save
      shareProcessNamespace: true # as PID 1, jaxhp would miss a SIGTERM that comes in start-up
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: jaxhp
          image: IMAGE # such as python:3.12, after `pip install '.[cuda]'` in jaxhp's source
          command: [jaxhp, train]
          args:
            - /shared/config.yaml
            - --out=/shared/run
            - --platform=gpu # fails, and does not train on the CPU, if JAX cannot use the GPUs
            - --distributed.coordinator=jaxhp-0.jaxhp:7000
            - --distributed.processes=2
            - --distributed.process-id=$(JOB_COMPLETION_INDEX)
          env:
            - {name: LD_LIBRARY_PATH, value: /usr/local/nvidia/lib64} # where GKE mounts the driver
          resources:
            requests: {cpu: "32", memory: 256Gi} # a save holds 12 bytes a parameter, shared among the pods
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: CLAIM # ReadWriteMany
        - name: shm # NCCL needs more than a container's 64 MB
          emptyDir: {medium: Memory}
