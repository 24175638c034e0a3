"""A mock of the W&B server, with the operations that the client needs to upload a run and its artifacts."""

import json
import re

from tests.loopback import MockHandler


class WandbHandler(MockHandler):
    """Stores each upload in `server.uploads`, under /artifact/NAME or /file/NAME."""

    def do_PUT(self):
        self.server.uploads[self.path] = self.read_body()
        self.send_content(b"")

    def do_POST(self):
        body = self.read_body()
        data = {}
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s*(\w*)", request["query"])[1]
            data = self.resolve_operation(operation, request.get("variables"))
        self.send_content(json.dumps({"data": data}).encode(), headers={"Content-Type": "application/json"})

    def read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def resolve_operation(self, operation, variables):
        def describe_upload(path):
            return {"uploadUrl": f"{self.server.url}/{path}", "uploadHeaders": []}

        match operation:
            case "Viewer":
                return {"viewer": {"id": "1", "entity": "team", "username": "user"}}
            case "UpsertBucket":
                project = {"name": "project", "entity": {"name": "team"}}
                return {"upsertBucket": {"bucket": {"id": "1", "name": variables["name"], "project": project}}}
            case "ArtifactType":
                return {"project": None}
            case "CreateArtifact":
                return {"createArtifact": {"artifact": {"id": "1", "state": "PENDING", "artifactSequence": {}}}}
            case "CreateArtifactManifest":
                return {"createArtifactManifest": {"artifactManifest": {"file": describe_upload("manifest")}}}
            case "CreateArtifactFiles":
                files = variables["input"]["artifactFiles"]
                nodes = [describe_upload(f"artifact/{file['name']}") | {"artifact": {"id": "1"}} for file in files]
                return {"createArtifactFiles": {"files": {"edges": [{"node": node} for node in nodes]}}}
            case "CreateRunFiles":
                files = [{"name": name} | describe_upload(f"file/{name}") for name in variables["files"]]
                return {"createRunFiles": {"files": files}}
        return {}
