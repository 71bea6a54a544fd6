resources:
  - server.yaml
  - jobs.yaml
images:
  - name: gangrun
    newName: localhost/gangrun # where you pushed deploy/Containerfile's image
    newTag: "1"
